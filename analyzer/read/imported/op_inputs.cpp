#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "analyzer/read/imported/op.h"

namespace fastmon {

const Sizes& OpInputs::shape(size_t argument) const {
  static const Sizes kNone;
  return argument < shapes.size() ? shapes[argument] : kNone;
}

DataType OpInputs::type(size_t argument) const {
  return argument < types.size() ? torch_data_type(types[argument]) : DataType::kUnknown;
}

DataType torch_data_type(std::string_view name) {
  using enum DataType;
  // Ops record C++ names, collectives the names of ScalarType.
  static constexpr auto kTypes = std::to_array<std::pair<std::string_view, DataType>>({
      {"float", kF32},      {"Float", kF32},   {"BFloat16", kBf16},    {"Half", kF16},  {"double", kF64},
      {"Double", kF64},     {"int", kI32},     {"Int", kI32},          {"long", kI64},  {"long int", kI64},
      {"Long", kI64},       {"__int64", kI64}, {"short", kI16},        {"Short", kI16}, {"short int", kI16},
      {"signed char", kI8}, {"Char", kI8},     {"unsigned char", kI8}, {"Byte", kI8},   {"bool", kI8},
      {"Bool", kI8},
  });
  if (const size_t scope = name.rfind("::"); scope != name.npos) name.remove_prefix(scope + 2);
  if (name.starts_with("Float8")) return kFp8;
  if (name.starts_with("Float4")) return kFp4;
  for (const auto& [spelling, type] : kTypes) {
    if (spelling == name) return type;
  }
  return kUnknown;
}

Sizes parse_integers(std::string_view text) {
  Sizes integers;
  const char* end = text.data() + text.size();
  for (const char* next = text.data(); next < end;) {
    int64_t value = -1;
    const char* past = std::from_chars(next, end, value).ptr;
    if (past != next) integers.push_back(value);
    // Whatever rewrote the file may have made 2 into 2.0.
    next = past == next ? next + 1 : std::find(past, end, ',');
  }
  return integers;
}

std::vector<Sizes> parse_shapes(std::string_view text) {
  constexpr size_t kMostArguments = 256;
  std::vector<Sizes> shapes;
  int depth = 0;
  size_t start = 0;
  bool nested = false;
  for (size_t i = 0; i < text.size() && shapes.size() < kMostArguments; ++i) {
    if (text[i] == '[') {
      nested = ++depth > 2;
      if (depth == 2) start = i;
    } else if (text[i] == ']') {
      if (--depth <= 0) break;
      if (depth == 1) shapes.push_back(nested ? Sizes() : parse_integers(text.substr(start, i - start)));
    }
  }
  return shapes;
}

std::optional<int64_t> count_elements(const Sizes& shape) {
  // Leaves room for callers to multiply by small constants and add up.
  constexpr int64_t kLargest = int64_t{1} << 56;
  int64_t matmul = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(matmul, size, &matmul) || matmul > kLargest) return std::nullopt;
  }
  return matmul;
}

}  // namespace fastmon
