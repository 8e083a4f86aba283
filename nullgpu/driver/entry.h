// What the driver's generated entry points call.
#pragma once

#include <span>

#include "nullgpu/common/traced_call.h"

namespace nullgpu {

Driver& driver();

template <class Parameters, class Body>
CUresult enter(uint32_t id, const char* name, CUfunction kernel, Parameters parameters, const Body& body) {
  if (!is_traced(driver(), Api::kDriver, id)) return body();
  return trace(driver(), {Api::kDriver, id, name, kernel != nullptr ? kernel->name : nullptr}, parameters,
               body);
}

inline const CUlaunchConfig* per_thread(const CUlaunchConfig* config, CUlaunchConfig&& copy = {}) {
  if (config == nullptr) return nullptr;
  copy = *config;
  copy.hStream = per_thread(copy.hStream);
  return &copy;
}

// The symbols that cuGetProcAddress gives for a name from a CUDA release on, oldest release first.
struct EntryVersion {
  const char* name;
  int release;
  const char* symbol;
  const char* per_thread_symbol;
};

std::span<const EntryVersion> entry_versions();

const char* status_name(CUresult code);

}  // namespace nullgpu
