#include "analyzer/infer/format/json_writer.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

namespace fastmon {

void JsonWriter::grow(size_t bytes) {
  constexpr size_t kLeastBytes = 1024;
  buffer_.resize(std::max(2 * (size_ + bytes), kLeastBytes));
}

// The arguments are those of std::to_chars.
template <typename... Arguments>
void JsonWriter::put_number(Arguments... arguments) {
  constexpr size_t kLongestNumber = 32;
  char* const start = room_for(kLongestNumber + 1);
  char* const end = std::to_chars(start, start + kLongestNumber, arguments...).ptr;
  size_ += static_cast<size_t>(end + 1 - start);
  *end = ',';
}

[[gnu::flatten]] void JsonWriter::integer(int64_t number) { put_number(number); }

[[gnu::flatten]] void JsonWriter::hex_string(uint64_t number) {
  put("\"");
  put_number(number, 16);
  close("\",");
}

void JsonWriter::real(double number) { std::isfinite(number) ? put_number(number) : null(); }

void JsonWriter::real_with_exponent(double number) {
  std::isfinite(number) ? put_number(number, std::chars_format::scientific) : null();
}

void JsonWriter::string(std::string_view text) {
  // Packed text is long, and has nothing to escape.
  if (std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }))
    return word(text);
  put(nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), ",");
}

}  // namespace fastmon
