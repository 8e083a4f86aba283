// The one function of libc10 that PyTorch's allocator calls for each block.
#pragma once

#include <cstddef>
#include <cstdint>

namespace c10 {

struct Device {
  int8_t type, index;
};

[[gnu::visibility("default")]] void reportMemoryUsageToProfiler(void* block, int64_t bytes, size_t allocated,
                                                                size_t reserved, Device device);

}  // namespace c10
