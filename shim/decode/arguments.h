// A copy of one launch's arguments. Reading past the end of one gives zero, never a fault.
#pragma once

#include <array>
#include <cstring>
#include <span>

#include "shim/capture/driver.h"

namespace fastmon::shim {

struct Argument {
  std::span<const std::byte> bytes;

  size_t size() const { return bytes.size(); }

  template <typename Value>
  Value read(size_t offset = 0) const {
    Value value{};
    if (offset + sizeof value <= size()) std::memcpy(&value, bytes.data() + offset, sizeof value);
    return value;
  }

  // Of a signed integer whose width, 4 or 8 bytes, is known only at run time.
  int64_t read_integer(size_t offset, size_t width) const {
    return width == sizeof(int64_t) ? read<int64_t>(offset) : read<int32_t>(offset);
  }
};

struct Arguments {
  std::span<const Parameter> parameters;
  const std::byte* bytes = nullptr;
  std::array<uint32_t, 3> grid{};

  size_t size() const { return parameters.size(); }

  Argument operator[](size_t index) const {
    if (index >= size()) return {};
    return {{bytes + parameters[index].offset, parameters[index].size}};
  }
};

constexpr size_t round_up(size_t size, size_t alignment) {
  return (size + alignment - 1) / alignment * alignment;
}

}  // namespace fastmon::shim
