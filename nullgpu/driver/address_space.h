// Device memory. Its addresses are reserved and inaccessible, so that touching one from the host crashes as
// it would on a GPU. The bytes live elsewhere, in pages that exist only once something other than zero is
// written.
#pragma once

#include <optional>

#include "nullgpu/driver/driver.h"

namespace nullgpu::memory {

inline constexpr size_t kGranularity = 2 << 20;

// The memory behind one or more mappings. It lasts until the last of them, and its handle, are gone.
struct Block {
  Block(Activity::Memory kind, CUdevice device, size_t bytes, size_t charged_bytes);
  Block(const Block&) = delete;
  ~Block();

  const Activity::Memory kind;
  const CUdevice device;
  const size_t bytes;
  const size_t charged_bytes;
  char* contents = nullptr;  // Device memory only; the host reaches the other kinds in place.
};

struct Mapping {
  // Which call undoes it.
  enum class Origin : uint8_t { kAllocated, kHostAllocated, kRegistered, kMapped };

  CUdeviceptr base;
  size_t bytes;
  Origin origin;
  std::shared_ptr<Block> block;
  CUmemoryPool pool = nullptr;
};

CUdeviceptr reserve(size_t bytes, size_t alignment, bool host_accessible);
void unreserve(CUdeviceptr base, size_t bytes);

// Returns false if the range overlaps another.
bool map(Mapping mapping);
// Fails unless a mapping of this origin begins exactly there.
Mapping unmap(CUdeviceptr base, Mapping::Origin origin);
std::optional<Mapping> find(CUdeviceptr address);

// Fails if the range begins in device memory and runs out of it.
Activity::Memory classify(CUdeviceptr address, size_t bytes);

// These skip any part of the range that is not mapped, which may have been freed in the meantime.
bool read(void* destination, CUdeviceptr source, size_t bytes);  // False if it found only zeros.
void write(CUdeviceptr destination, const void* source, size_t bytes);
void copy(CUdeviceptr destination, CUdeviceptr source, size_t bytes);
void clear(CUdeviceptr destination, size_t bytes);

}  // namespace nullgpu::memory
