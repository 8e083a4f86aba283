// How the libraries reach the driver: by dlopen and by name, so that nothing can be interposed in between.
#pragma once

#include <string>

#include "nullgpu/common/private_api.h"
#include "nullgpu/common/support.h"

#define NULLGPU_STRING(name) #name
// The driver's function of this name, looked up once.
#define DRIVER(name)                                                                           \
  ([] {                                                                                        \
    static auto* const entry =                                                                 \
        reinterpret_cast<decltype(&::name)>(nullgpu::find_driver_entry(NULLGPU_STRING(name))); \
    return entry;                                                                              \
  }())

namespace nullgpu {

// Null if the null GPU's libcuda.so.1 cannot be loaded.
Driver* find_driver();

// Never null: without a driver, the function that it returns fails.
void* find_driver_entry(const char* symbol);

// Starts the driver and gives the thread a context if it has none, as a first runtime call does.
CUresult ensure_context();

enum class Precision : uint8_t { kFp64, kFp32, kTf32, kFp16, kBf16, kFp8, kInt8, kFp4 };

// Whether the card has TF32, and NVIDIA_TF32_OVERRIDE leaves it on.
bool allows_tf32();

// The model for matrix work: a fixed share of the card's dense peak.
double seconds_for_flops(double flops, Precision precision);

// The model for work that only streams through memory.
double seconds_for_bytes(double bytes);

// "sm80" and the like, for kernel names.
std::string architecture_name();

struct LibraryLaunch {
  const char* name;
  CUstream stream;
  double seconds;
  unsigned blocks = 1;
  unsigned threads = 256;
  std::shared_ptr<Rendezvous> rendezvous = nullptr;
};

CUresult launch(const LibraryLaunch& kernel);

inline CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace nullgpu
