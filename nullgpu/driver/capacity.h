// How much of each card is taken, and what becomes of a request that it cannot hold.
#pragma once

#include <cuda.h>

namespace nullgpu::memory {

// Counts against a device's capacity, or fails with CUDA_ERROR_OUT_OF_MEMORY.
void charge(CUdevice device, size_t bytes);
void refund(CUdevice device, size_t bytes);
size_t free_bytes(CUdevice device);

// Fails a request that no card could be given, before its size is rounded.
void require_possible(size_t bytes);

// NULLGPU_OVERCOMMIT=retry. A caching allocator frees its cache only when it is refused, so a request that
// would take more than the card has, or has ever given, fails once. The thread's requests are then granted
// until end_retry().
void refuse_once(CUdevice device, size_t bytes);
void end_retry();

}  // namespace nullgpu::memory
