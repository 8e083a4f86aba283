#include "analyzer/infer/format/json_writer.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

namespace fastmon {

void JsonWriter::grow(size_t bytes) {
  constexpr size_t kLeastBytes = 1024;
  buffer_.resize(std::max(2 * (size_ + bytes), kLeastBytes));
}

template <typename... Arguments>
void JsonWriter::put_number(std::string_view before, std::string_view after, Arguments... arguments) {
  constexpr size_t kLongestNumber = 32;
  char* const start = room_for(before.size() + kLongestNumber + after.size());
  char* next = start + before.copy(start, before.size());
  next = std::to_chars(next, next + kLongestNumber, arguments...).ptr;
  size_ += static_cast<size_t>(next - start) + after.size();
  after.copy(next, after.size());
}

// Most numbers are small, and those take fewer instructions as 32 bits.
[[gnu::flatten]] void JsonWriter::integer(int64_t number) {
  if (std::in_range<uint32_t>(number)) return put_number("", ",", static_cast<uint32_t>(number));
  put_number("", ",", number);
}

[[gnu::flatten]] void JsonWriter::hex_string(uint64_t number) { put_number("\"", "\",", number, 16); }

void JsonWriter::real(double number) { std::isfinite(number) ? put_number("", ",", number) : null(); }

void JsonWriter::real_with_exponent(double number) {
  std::isfinite(number) ? put_number("", ",", number, std::chars_format::scientific) : null();
}

void JsonWriter::string(std::string_view text) {
  // Packed text is long, and has nothing to escape.
  if (std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }))
    return word(text);
  put(nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), ",");
}

}  // namespace fastmon
