#include "shim/write/trace_encoder.h"

#include <charconv>
#include <cstring>
#include <nlohmann/json.hpp>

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
      } else if (!is_default(value, defaults.*field.member)) {
        add(field.key, value);
      }
    });
  }

  void end() {
    put("}\n");
    encoder_.size_ = static_cast<size_t>(next_ - encoder_.buffer_.data());
  }

 private:
  static constexpr size_t kFixedFieldsBytes =
      1024;  // More than any record takes without its strings and lists.
  static constexpr size_t kNumberBytes = 24, kOperandBytes = 80;

  static bool is_default(const auto& value, const auto& standard) { return value == standard; }
  static bool is_default(const std::vector<Operand>& operands, const std::vector<Operand>&) {
    return operands.empty();
  }

  [[gnu::noinline]] void make_room(size_t bytes) {
    std::vector<char>& buffer = encoder_.buffer_;
    const auto used = static_cast<size_t>(next_ - buffer.data());
    if (used + bytes + kFixedFieldsBytes <= buffer.size()) return;
    buffer.resize(2 * (used + bytes + kFixedFieldsBytes));
    next_ = buffer.data() + used;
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
  template <typename Integer>
  void spell(const std::optional<Integer>& number) {
    spell(number.value_or(0));
  }

  template <typename Enum>
  requires std::is_enum_v<Enum>
  void spell(Enum value) {
    put("\"");
    put(trace::kNames<Enum>[static_cast<size_t>(value)]);
    put("\"");
  }

  [[gnu::noinline]] void spell(const std::string& text) {
    const std::string quoted =
        nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    make_room(quoted.size());
    put(quoted);
  }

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

  TraceEncoder& encoder_;
  char* next_;
};

void TraceEncoder::add_header(const ProcessInfo& process) {
  Line line(*this, trace::kRecord<ProcessInfo>.name);
  line.add("format", std::string(trace::kFormat));
  line.add("version", trace::kVersion);
  line.add("fastmon", std::string(FASTMON_VERSION));
  line.add("base_unix_s", process.base_ns / trace::kSecondNs);
  line.add_fields(process);
  line.end();
}

void TraceEncoder::add(const Event& event) {
  std::visit(
      [&]<typename Kind>(const Kind& record) {
        if constexpr (trace::Recorded<Kind>) {
          trace::Envelope envelope{event.time_ns, event.thread, event.device, event.phase};
          if constexpr (requires { record.start_ns; }) envelope.time_ns = record.start_ns;
          Line line(*this, trace::kRecord<Kind>.name);
          line.add_fields(envelope);
          line.add_fields(record, envelope.time_ns);
          line.end();
        }
      },
      event.what);
}

void TraceEncoder::add(const trace::Dropped& dropped) {
  Line line(*this, trace::kRecord<trace::Dropped>.name);
  line.add_fields(dropped);
  line.end();
}

void TraceEncoder::add_trailer(int64_t time_ns) {
  Line line(*this, trace::kTrailer);
  line.add_fields(trace::Envelope{.time_ns = time_ns});
  line.end();
}

}  // namespace fastmon::shim
