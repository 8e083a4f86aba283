// Writes any record of the format's tables as a line of JSON. analyzer/read/fastmon/fields.h reads it back.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <variant>

#include "analyzer/infer/format/json_writer.h"
#include "fastmon/trace_format.h"

namespace fastmon::trace {

class RecordWriter {
 public:
  // One line, named after `record`, that has the fields of `parts` too.
  template <typename Kind, typename... Parts>
  void add_record(const Kind& record, const Parts&... parts) {
    begin_line(kRecord<Kind>.name);
    add_fields(record);
    (add_fields(parts), ...);
    end_line();
  }

  std::string_view text() const { return json_.text(); }
  void clear() { json_.truncate(0); }

 protected:
  [[gnu::always_inline]] void begin_line(std::string_view name) {
    json_.begin_object();
    json_.key(kRecordKey).word(name);
  }

  void end_line() { json_.end_line(); }

  template <typename Value>
  void add_field(std::string_view key, const Value& value) {
    json_.key(key);
    write(value);
  }

  // Leaves out those at their defaults. A Duration is reckoned from `time_ns`.
  template <typename Kind>
  [[gnu::flatten]] void add_fields(const Kind& record, int64_t time_ns = 0) {
    static const Kind defaults{};
    for_each_field<Kind>([&](const auto& field) {
      const auto& value = record.*field.member;
      if constexpr (std::is_same_v<decltype(field), const Duration<Kind>&>) {
        add_field(field.key, value - time_ns);
      } else if constexpr (Recorded<std::remove_cvref_t<decltype(value)>>) {
        add_unless_empty(field.key, value);
      } else if (!is_default(value, defaults.*field.member)) {
        add_field(field.key, value);
      }
    });
  }

 private:
  static bool is_default(const auto& value, const auto& standard) { return value == standard; }
  template <typename Item>
  static bool is_default(const std::vector<Item>& items, const std::vector<Item>&) {
    return items.empty();
  }
  template <typename Value>
  static bool is_default(const std::optional<Value>& value, const std::optional<Value>&) {
    return !value;
  }
  template <typename... Kinds>
  static bool is_default(const std::variant<Kinds...>&, const std::variant<Kinds...>&) {
    return false;
  }

  template <typename Kind>
  [[gnu::noinline]] void add_unless_empty(std::string_view key, const Kind& record) {
    const size_t before = json_.size();
    add_field(key, record);
    if (json_.text().ends_with("{},")) json_.truncate(before);
  }

  void write(bool value) { json_.boolean(value); }
  void write(uint64_t address) { json_.hex_string(address); }
  void write(std::integral auto number) { json_.integer(static_cast<int64_t>(number)); }
  void write(const std::string& text) { json_.string(text); }

  // With an exponent, no reader takes it for an integer that is too large.
  void write(double number) { json_.real_with_exponent(number); }

  template <typename Enum>
  requires std::is_enum_v<Enum>
  [[gnu::noinline]] void write(Enum value) { json_.word(kNames<Enum>[static_cast<size_t>(value)]); }

  template <typename Value>
  void write(const std::optional<Value>& value) {
    value ? write(*value) : json_.null();
  }

  template <Recorded Kind>
  [[gnu::noinline]] void write(const Kind& record) {
    json_.begin_object();
    add_fields(record);
    json_.end_object();
  }

  // As an array of its fields, without trailing defaults.
  void write(const Operand& operand) {
    json_.begin_array();
    size_t needed = json_.size();
    for_each_field<Operand>([&](const auto& field) {
      write(operand.*field.member);
      if (operand.*field.member != Operand{}.*field.member) needed = json_.size();
    });
    json_.truncate(needed);
    json_.end_array();
  }

  // As an object with one key, the name of the record that it holds.
  template <typename... Kinds>
  [[gnu::noinline]] void write(const std::variant<Kinds...>& one_of) {
    json_.begin_object();
    std::visit([&]<typename Kind>(const Kind& held) { add_field(kRecord<Kind>.name, held); }, one_of);
    json_.end_object();
  }

  template <typename Item>
  [[gnu::noinline]] void write(const std::vector<Item>& items) {
    if constexpr (HasCompactList<Item>) {
      write(CompactList<Item>::encode(items));
    } else {
      write_list<Item>(items);
    }
  }

  // Without trailing zeros.
  template <std::integral Integer, size_t kSize>
  void write(const std::array<Integer, kSize>& numbers) {
    size_t size = kSize;
    while (size > 0 && numbers[size - 1] == 0) --size;
    write_list<Integer>({numbers.data(), size});
  }

  template <typename Item>
  [[gnu::noinline]] void write_list(std::span<const Item> items) {
    json_.begin_array();
    for (const Item& item : items) write(item);
    json_.end_array();
  }

  JsonWriter json_;
};

// With its line break.
std::string line_of(const auto& record) {
  RecordWriter writer;
  writer.add_record(record);
  return std::string(writer.text());
}

}  // namespace fastmon::trace
