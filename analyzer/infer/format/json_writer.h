// Streams JSON into a buffer. A document tree would allocate for each value, and this writes millions.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace fastmon {

// Each value is written with a comma after it, which a closing bracket or finish() takes back.
class JsonWriter {
 public:
  void begin_object() { put("{"); }
  void end_object() { close("},"); }
  void begin_array() { put("["); }
  void end_array() { close("],"); }

  // Keys and words are the program's own, and are not escaped.
  JsonWriter& key(std::string_view name) {
    put("\"", name, "\":");
    return *this;
  }
  void word(std::string_view text) { put("\"", text, "\","); }

  // Bytes that are not UTF-8 become U+FFFD.
  void string(std::string_view text);

  void null() { put("null,"); }
  void boolean(bool value) { value ? put("true,") : put("false,"); }
  void integer(int64_t number);
  void hex_string(uint64_t number);

  // The shortest that reads back the same. JSON has no infinity or NaN, so those are null.
  void real(double number);
  void real_with_exponent(double number);

  // Ends a top-level value, and puts `separator` after it.
  void finish(std::string_view separator = {}) { close(separator); }

  std::string_view text() const { return {buffer_.data(), size_}; }
  size_t size() const { return size_; }
  void truncate(size_t size) { size_ = size; }

 private:
  char* room_for(size_t bytes) {
    if (size_ + bytes > buffer_.size()) grow(bytes);
    return buffer_.data() + size_;
  }

  template <typename... Texts>
  void put(const Texts&... texts) {
    const size_t bytes = (std::string_view(texts).size() + ...), end = size_ + bytes;
    char* next = room_for(bytes);
    ((next += std::string_view(texts).copy(next, std::string_view::npos)), ...);
    size_ = end;
  }

  void close(std::string_view text) {
    if (buffer_[size_ - 1] == ',') --size_;
    put(text);
  }

  [[gnu::noinline]] void grow(size_t bytes);

  template <typename... Arguments>
  void put_number(Arguments... arguments);

  std::vector<char> buffer_;
  size_t size_ = 0;
};

}  // namespace fastmon
