// What the generated entry points of the driver and the runtime share.
#pragma once

#include <cstring>
#include <type_traits>

#include "nullgpu/common/private_api.h"

namespace nullgpu {

inline bool is_traced(const Driver& driver, Api api, uint32_t id) {
  return driver.traced[static_cast<size_t>(api)][id].load(std::memory_order_acquire);
}

// Runs a call between CUPTI's callbacks. Its parameters die with it, so they are overwritten afterwards.
template <class Parameters, class Body>
auto trace(Driver& driver, ApiCall call, Parameters& parameters, const Body& body) {
  Tool* tool = driver.tool.load(std::memory_order_relaxed);
  if constexpr (std::is_class_v<Parameters>) call.parameters = &parameters;
  tool->enter(call);
  const auto status = body();
  call.status = status;
  tool->exit(call);
  std::memset(static_cast<void*>(&parameters), 0xdb, sizeof parameters);
  asm volatile("" : : "r"(&parameters) : "memory");
  return status;
}

// In a _ptsz function, the null stream is the calling thread's own.
inline CUstream per_thread(CUstream stream) { return stream != nullptr ? stream : CU_STREAM_PER_THREAD; }

}  // namespace nullgpu
