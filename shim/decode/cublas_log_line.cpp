#include "shim/decode/cublas_log_line.h"

#include <charconv>
#include <utility>

namespace fastmon::shim {
namespace {

// What follows `key`, up to one of `ends`. The log leaves out what has its default value.
std::string_view field(std::string_view text, std::string_view key, std::string_view ends = " ]") {
  const size_t at = text.find(key);
  if (at == text.npos) return {};
  text.remove_prefix(at + key.size());
  return text.substr(0, text.find_first_of(ends));
}

// 0 for what is no number.
int64_t number(std::string_view text) {
  const bool hex = text.starts_with("0X") || text.starts_with("0x");
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin() + (hex ? 2 : 0), text.end(), value, hex ? 16 : 10);
  return error == std::errc{} && end == text.end() ? value : 0;
}

struct Matrix {
  Matrix(std::string_view text, bool transposed)
      : type(field(text, "type=")),
        rows(number(field(text, transposed ? " cols=" : " rows="))),
        columns(number(field(text, transposed ? " rows=" : " cols="))) {}

  DataType element_type() const {
    using enum DataType;
    constexpr std::pair<std::string_view, DataType> kNames[] = {
        {"_64F", kF64},     {"_32F", kF32},     {"_16F", kF16}, {"_16BF", kBf16}, {"_8F_E4M3", kFp8},
        {"_8F_E5M2", kFp8}, {"_4F_E2M1", kFp4}, {"_8I", kI8},   {"_8U", kI8},     {"_32I", kI32}};
    for (const auto& [name, meaning] : kNames) {
      if (type.ends_with(name)) return meaning;
    }
    return kUnknown;
  }

  std::string_view type;
  int64_t rows, columns;
};

DataType fp32_arithmetic(std::string_view compute) {
  if (compute.ends_with("FAST_TF32")) return DataType::kTf32;
  if (compute.ends_with("FAST_16BF")) return DataType::kBf16;
  return compute.ends_with("FAST_16F") ? DataType::kF16 : DataType::kF32;
}

}  // namespace

std::optional<LoggedGemm> parse_cublas_log_line(std::string_view line) {
  if (field(line, "[Trace][").find("Matmul") == line.npos) return {};
  const std::string_view operation = field(line, " computeDesc=[", "]"),
                         output = field(line, " Ddesc=[", "]");
  const auto transposes = [&](std::string_view key) {
    return field(operation, key) == "OP_T" || field(operation, key) == "OP_C";
  };
  const bool transpose_a = transposes(" transa="), transpose_b = transposes(" transb=");
  const Matrix a(field(line, " Adesc=[", "]"), transpose_a), b(field(line, " Bdesc=[", "]"), transpose_b);
  const Matrix d(output, false);
  const std::string_view batch_text = field(output, " batchCount=");
  const int64_t batch = batch_text.empty() ? 1 : number(batch_text);
  constexpr int64_t kLongestSide = int64_t{1} << 40;
  for (const int64_t size : {d.rows, d.columns, a.columns, batch}) {
    if (size <= 0 || size > kLongestSide) return {};
  }
  if (operation.empty() || a.rows != d.rows || b.columns != d.columns || a.columns != b.rows) return {};

  const DataType input = a.element_type();
  const int64_t parts = a.type.starts_with("C_") ? 2 : 1;  // As the wrappers count a complex matmul.
  const auto address = [&](std::string_view key) { return static_cast<Address>(number(field(line, key))); };
  return LoggedGemm{
      number(field(line, "[cublasLt][")),
      {.type = input == DataType::kF32 ? fp32_arithmetic(field(operation, "computeType=")) : input,
       .output_type = d.element_type(),
       .transpose_a = transpose_a,
       .transpose_b = transpose_b,
       .m = d.rows * parts,
       .n = d.columns,
       .k = a.columns * parts,
       .batch = batch,
       .a = address(" A="),
       .b = address(" B="),
       .d = address(" D="),
       .bias = address(" biasPointer=")}};
}

}  // namespace fastmon::shim
