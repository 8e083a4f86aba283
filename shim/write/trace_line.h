// Spells any record of the format's tables.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstring>

#include "analyzer/infer/format/packed_collectives.h"
#include "analyzer/infer/format/summary_format.h"
#include "shim/write/trace_encoder.h"

namespace fastmon::shim {

// One JSON object. Numbers and names are spelled in place, as millions of lines pass through here.
class TraceEncoder::Line {
 public:
  Line(TraceEncoder& encoder, std::string_view name) : encoder_(encoder) {
    next_ = encoder_.buffer_.data() + encoder_.size_;
    make_room(0);
    put("{\"");
    put(trace::kRecordKey);
    put("\":\"");
    put(name);
    put("\"");
  }

  template <typename Value>
  void add(std::string_view key, const Value& value) {
    put(",\"");
    put(key);
    put("\":");
    spell(value);
  }

  template <typename Kind>
  [[gnu::flatten]] void add_fields(const Kind& record, int64_t time_ns = 0) {
    static const Kind defaults{};
    trace::for_each_field<Kind>([&](const auto& field) {
      const auto& value = record.*field.member;
      if constexpr (std::is_same_v<decltype(field), const trace::Duration<Kind>&>) {
        add(field.key, value - time_ns);
      } else if constexpr (trace::Recorded<std::remove_cvref_t<decltype(value)>>) {
        add_unless_empty(field.key, value);
      } else if (!is_default(value, defaults.*field.member)) {
        add(field.key, value);
      }
    });
  }

  void end() {
    put("}\n");
    encoder_.size_ = used();
  }

 private:
  // More than any record takes without its strings, lists and inner records.
  static constexpr size_t kFixedFieldsBytes = 1024;
  static constexpr size_t kNumberBytes = 24, kOperandBytes = 80;

  static bool is_default(const auto& value, const auto& standard) { return value == standard; }
  template <typename Item>
  static bool is_default(const std::vector<Item>& items, const std::vector<Item>&) {
    return items.empty();
  }
  template <typename Value>
  static bool is_default(const std::optional<Value>& value, const std::optional<Value>&) {
    return !value;
  }
  static bool is_default(const Shape&, const Shape&) { return false; }

  size_t used() const { return static_cast<size_t>(next_ - encoder_.buffer_.data()); }

  template <typename Kind>
  [[gnu::noinline]] void add_unless_empty(std::string_view key, const Kind& record) {
    const size_t before = used();
    add(key, record);
    if (used() - before == key.size() + std::string_view(",\"\":{}").size())
      next_ = encoder_.buffer_.data() + before;
  }

  [[gnu::noinline]] void make_room(size_t bytes) {
    std::vector<char>& buffer = encoder_.buffer_;
    const size_t held = used();
    if (held + bytes + kFixedFieldsBytes <= buffer.size()) return;
    buffer.resize(2 * (held + bytes + kFixedFieldsBytes));
    next_ = buffer.data() + held;
  }

  void put(std::string_view text) {
    std::memcpy(next_, text.data(), text.size());
    next_ += text.size();
  }

  [[gnu::noinline]] void spell(int64_t number) {
    next_ = std::to_chars(next_, next_ + kNumberBytes, number).ptr;
  }

  [[gnu::noinline]] void spell(uint64_t address) {
    put("\"");
    next_ = std::to_chars(next_, next_ + kNumberBytes, address, 16).ptr;
    put("\"");
  }

  void spell(bool value) { put(value ? "true" : "false"); }
  void spell(std::integral auto number) { spell(static_cast<int64_t>(number)); }
  template <typename Value>
  void spell(const std::optional<Value>& value) {
    if (value) spell(*value);
  }

  // With an exponent, no reader takes it for an integer that is too large.
  void spell(double number) {
    next_ = std::to_chars(next_, next_ + kNumberBytes, number, std::chars_format::scientific).ptr;
  }

  template <typename Enum>
  requires std::is_enum_v<Enum>
  void spell(Enum value) {
    put("\"");
    put(trace::kNames<Enum>[static_cast<size_t>(value)]);
    put("\"");
  }

  [[gnu::noinline]] void spell(const std::string& text);

  void spell(const std::array<int32_t, 5>& sizes) {
    put("[");
    for (const int32_t& size : sizes) {
      if (size == 0) break;
      if (&size != sizes.data()) put(",");
      spell(size);
    }
    put("]");
  }

  [[gnu::noinline]] void spell(const std::vector<Operand>& operands) {
    make_room(operands.size() * kOperandBytes);
    put("[");
    for (const Operand& operand : operands) {
      put(&operand == operands.data() ? "[" : ",[");
      char* const start = next_;
      char* needed = next_;
      trace::for_each_field<Operand>([&](const auto& field) {
        if (next_ != start) put(",");
        spell(operand.*field.member);
        if (operand.*field.member != Operand{}.*field.member) needed = next_;
      });
      next_ = needed;
      put("]");
    }
    put("]");
  }

  template <trace::Recorded Kind>
  [[gnu::noinline]] void spell(const Kind& record) {
    make_room(0);
    const size_t start = used();
    add_fields(record);
    if (used() == start) put(",");
    encoder_.buffer_[start] = '{';
    put("}");
    make_room(0);
  }

  [[gnu::noinline]] void spell(const Shape& shape) {
    const size_t start = used();
    std::visit([&]<typename Kind>(const Kind& call) { add(trace::kRecord<Kind>.name, call); }, shape);
    encoder_.buffer_[start] = '{';
    put("}");
  }

  template <typename Item>
  [[gnu::noinline]] void spell_list(std::span<const Item> items) {
    put("[");
    for (const Item& item : items) {
      if (&item != items.data()) put(",");
      spell(item);
    }
    put("]");
  }

  template <typename Item>
  void spell(const std::vector<Item>& items) {
    spell_list<Item>(items);
  }

  // Without trailing zeros.
  template <size_t kSize>
  void spell(const std::array<int64_t, kSize>& counts) {
    make_room(kSize * kNumberBytes);
    size_t size = kSize;
    while (size > 0 && counts[size - 1] == 0) --size;
    spell_list<int64_t>({counts.data(), size});
  }

  [[gnu::noinline]] void spell(const std::vector<CollectiveRun>& runs) { spell(pack_collectives(runs)); }

  TraceEncoder& encoder_;
  char* next_;
};

template <typename Kind, typename... Parts>
void TraceEncoder::add_record(const Kind& record, const Parts&... parts) {
  Line line(*this, trace::kRecord<Kind>.name);
  line.add_fields(record);
  (line.add_fields(parts), ...);
  line.end();
}

}  // namespace fastmon::shim
