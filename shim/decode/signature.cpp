#include "shim/decode/signature.h"

#include <charconv>

namespace fastmon::shim {
namespace {

std::string_view trim(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

}  // namespace

Template::Template(std::string_view text) {
  const size_t open = text.find_first_of("<(");
  name = text.substr(0, open);
  name.remove_prefix(name.find_last_of(": ") + 1);
  if (open != std::string_view::npos && text[open] == '<') arguments = list_items(text.substr(open));
}

std::vector<std::string_view> list_items(std::string_view text) {
  std::vector<std::string_view> items;
  int depth = 0;
  size_t start = 1;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '<' || letter == '(' || letter == '{') ++depth;
    if (letter == '>' || letter == ')' || letter == '}') --depth;
    if (depth == 0 || (depth == 1 && letter == ',')) {
      if (i > start) items.push_back(trim(text.substr(start, i - start)));
      start = i + 1;
    }
    if (depth == 0) break;
  }
  return items;
}

DataType type_named(std::string_view cpp_type) {
  using enum DataType;
  constexpr std::pair<std::string_view, DataType> kTypes[] = {
      {"float", kF32},        {"double", kF64},         {"c10::Half", kF16},
      {"__half", kF16},       {"c10::BFloat16", kBf16}, {"__nv_bfloat16", kBf16},
      {"long", kI64},         {"unsigned long", kI64},  {"int", kI32},
      {"unsigned int", kI32}, {"short", kI16},          {"unsigned short", kI16},
      {"bool", kI8},          {"signed char", kI8},     {"unsigned char", kI8}};
  if (cpp_type.ends_with('&')) cpp_type.remove_suffix(1);
  if (cpp_type.ends_with(" const")) cpp_type.remove_suffix(std::size(" const") - 1);
  for (const auto& [name, type] : kTypes) {
    if (cpp_type == name) return type;
  }
  return cpp_type.starts_with("c10::Float8_") ? kFp8 : kUnknown;
}

size_t leading_number(std::string_view text) {
  size_t number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

}  // namespace fastmon::shim
