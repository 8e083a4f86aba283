// Streams JSON into a buffer. A document tree would allocate for each value, and this writes millions.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace fastmon {

// Each value is written with a comma after it, which a closing bracket takes back.
class JsonWriter {
 public:
  void begin_object() { put("{"); }
  void end_object() { close("},"); }
  void begin_array() { put("["); }
  void end_array() { close("],"); }

  // Keys and words are the program's own, and are not escaped.
  [[gnu::always_inline]] JsonWriter& key(std::string_view name) {
    put("\"", name, "\":");
    return *this;
  }
  [[gnu::always_inline]] void word(std::string_view text) { put("\"", text, "\","); }

  // Bytes that are not UTF-8 become U+FFFD.
  void string(std::string_view text);

  void null() { put("null,"); }
  void boolean(bool value) { value ? put("true,") : put("false,"); }
  void integer(int64_t number);
  void hex_string(uint64_t number);

  // The shortest that reads back the same. JSON has no infinity or NaN, so those are null.
  void real(double number);
  void real_with_exponent(double number);

  // Ends the outermost object, and its line.
  void end_line() { close("}\n"); }

  // Takes back the comma after the outermost value.
  void finish() { close(""); }

  std::string_view text() const { return {buffer_.data(), size_}; }
  size_t size() const { return size_; }
  void truncate(size_t size) { size_ = size; }

 private:
  [[gnu::always_inline]] char* room_for(size_t bytes) {
    if (size_ + bytes > buffer_.size()) grow(bytes);
    return buffer_.data() + size_;
  }

  // Inlined, the lengths are constants and each copy is a move or two.
  [[gnu::always_inline]] void put(std::string_view text, std::string_view more = "",
                                  std::string_view rest = "") {
    const size_t bytes = text.size() + more.size() + rest.size(), end = size_ + bytes;
    char* const next = room_for(bytes);
    std::memcpy(next, text.data(), text.size());
    std::memcpy(next + text.size(), more.data(), more.size());
    std::memcpy(next + text.size() + more.size(), rest.data(), rest.size());
    size_ = end;
  }

  [[gnu::always_inline]] void close(std::string_view text) {
    if (buffer_[size_ - 1] == ',') --size_;
    put(text);
  }

  [[gnu::noinline]] void grow(size_t bytes);

  // The arguments are those of std::to_chars.
  template <typename... Arguments>
  void put_number(std::string_view before, std::string_view after, Arguments... arguments);

  std::vector<char> buffer_;
  size_t size_ = 0;
};

}  // namespace fastmon
