// Element types, as the trace spells them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace fastmon {

// kTf32 names fp32 data multiplied on the tensor cores, which has a peak of its own.
enum class DataType : uint8_t { kUnknown, kF64, kF32, kTf32, kF16, kBf16, kFp8, kFp4, kI8, kI16, kI32, kI64 };

struct DataTypeInfo {
  std::string_view name;
  int bits;
};

inline constexpr auto kDataTypes = std::to_array<DataTypeInfo>({
    {"unknown", 0},
    {"fp64", 64},
    {"fp32", 32},
    {"tf32", 32},
    {"fp16", 16},
    {"bf16", 16},
    {"fp8", 8},
    {"fp4", 4},
    {"int8", 8},
    {"int16", 16},
    {"int32", 32},
    {"int64", 64},
});

constexpr std::string_view name_of(DataType type) { return kDataTypes[static_cast<size_t>(type)].name; }

constexpr int bits_of(DataType type) { return kDataTypes[static_cast<size_t>(type)].bits; }

constexpr int64_t bytes_of(DataType type, int64_t elements) { return (elements * bits_of(type) + 7) / 8; }

constexpr bool is_floating(DataType type) { return type >= DataType::kF64 && type <= DataType::kFp4; }

constexpr DataType data_type_named(std::string_view name) {
  for (size_t i = 0; i < kDataTypes.size(); ++i) {
    if (kDataTypes[i].name == name) return static_cast<DataType>(i);
  }
  return DataType::kUnknown;
}

}  // namespace fastmon
