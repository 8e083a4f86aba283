// What the runtime's generated entry points call, and the calls that nvcc's generated code makes.
#pragma once

#include <cuda_runtime_api.h>
#include <cupti_runtime_cbid.h>

#include "nullgpu/common/driver_client.h"
#include "nullgpu/common/traced_call.h"

// NVIDIA declares these only in headers that need nvcc.
extern "C" {
void** __cudaRegisterFatBinary(void* image);
void __cudaRegisterFatBinaryEnd(void** module);
void __cudaUnregisterFatBinary(void** module);
char __cudaInitModule(void** module);
void __cudaRegisterFunction(void** module, const char* host_stub, char* device_function, const char* name,
                            int thread_limit, uint3* thread, uint3* block, dim3* block_size, dim3* grid_size,
                            int* warp_size);
void __cudaRegisterVar(void** module, char* host_shadow, char* device_address, const char* name,
                       int is_extern, size_t bytes, int is_constant, int is_global);
void __cudaRegisterManagedVar(void** module, void** host_pointer, char* device_address, const char* name,
                              int is_extern, size_t bytes, int is_constant, int is_global);
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream);
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void* stream);
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* host_stub);
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream);
cudaError_t __cudaLaunchKernel_ptsz(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                                    size_t shared_bytes, cudaStream_t stream);
// From cuda_profiler_api.h, which is a package of its own.
cudaError_t cudaProfilerStart();
cudaError_t cudaProfilerStop();
}

namespace nullgpu {

inline constinit thread_local cudaError_t last_error = cudaSuccess;

const char* status_name(cudaError_t code);
const char* kernel_name(const void* function);

template <class Parameters, class Body>
cudaError_t enter(uint32_t id, const char* name, const void* kernel, Parameters parameters,
                  const Body& body) {
  Driver* driver = find_driver();
  const cudaError_t status =
      driver != nullptr && is_traced(*driver, Api::kRuntime, id)
          ? trace(*driver, {Api::kRuntime, id, name, kernel_name(kernel)}, parameters, body)
          : body();
  if (status != cudaSuccess && status != cudaErrorNotReady &&
      id != CUPTI_RUNTIME_TRACE_CBID_cudaGetLastError_v3020) {
    last_error = status;
  }
  return status;
}

inline const cudaLaunchConfig_t* per_thread(const cudaLaunchConfig_t* config,
                                            cudaLaunchConfig_t&& copy = {}) {
  if (config == nullptr) return nullptr;
  copy = *config;
  copy.stream = per_thread(copy.stream);
  return &copy;
}

}  // namespace nullgpu
