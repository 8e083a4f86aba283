// Versions, errors and devices.
#include <array>
#include <mutex>

#include "nullgpu/runtime/runtime.h"

namespace nullgpu {
namespace {

void start_driver() { check(DRIVER(cuInit)(0)); }

CUcontext primary_context(int device) {
  start_driver();
  static std::array<std::atomic<CUcontext>, 64> retained{};
  require(device >= 0 && device < std::ssize(retained), cudaErrorInvalidDevice);
  CUcontext context = retained[device];
  if (context == nullptr) {
    check(DRIVER(cuDevicePrimaryCtxRetain)(&context, device));
    retained[device] = context;
  }
  return context;
}

int attribute_of(CUdevice_attribute attribute, int device) {
  int value = 0;
  check(DRIVER(cuDeviceGetAttribute)(&value, attribute, device));
  return value;
}

}  // namespace

namespace api {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  const char* name = status_name(error);
  return name != nullptr ? name : "unrecognized error code";
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    default:
      return api::cudaGetErrorName(error);
  }
}

cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, find_driver() != nullptr ? CUDA_VERSION : 0);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned release,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* found) {
  start_driver();
  return static_cast<cudaError_t>(
      DRIVER(cuGetProcAddress)(name, function, static_cast<int>(release), flags,
                               reinterpret_cast<CUdriverProcAddressQueryResult*>(found)));
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* found) {
  return api::cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, found);
}

cudaError_t cudaGetDeviceCount(int* count) {
  check(answer(count, 0));
  start_driver();
  return static_cast<cudaError_t>(DRIVER(cuDeviceGetCount)(count));
}

cudaError_t cudaGetDevice(int* device) {
  CUcontext context = find_driver() != nullptr ? find_driver()->current_context() : nullptr;
  if (context == nullptr) start_driver();
  return answer(device, context != nullptr ? context->device : 0);
}

cudaError_t cudaSetDevice(int device) {
  return static_cast<cudaError_t>(DRIVER(cuCtxSetCurrent)(primary_context(device)));
}

cudaError_t cudaDeviceSynchronize() { return FORWARD(cuCtxSynchronize_v2, nullptr); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  start_driver();
  return answer(value, attribute_of(static_cast<CUdevice_attribute>(attribute), device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  start_driver();
  cudaDeviceProp found{};
  check(DRIVER(cuDeviceGetName)(found.name, sizeof found.name, device));
  check(DRIVER(cuDeviceGetUuid)(&found.uuid, device));
  check(DRIVER(cuDeviceTotalMem)(&found.totalGlobalMem, device));
#define NULLGPU_PROPERTY(field, attribute) found.field = attribute_of(CU_DEVICE_ATTRIBUTE_##attribute, device)
  NULLGPU_PROPERTY(major, COMPUTE_CAPABILITY_MAJOR);
  NULLGPU_PROPERTY(minor, COMPUTE_CAPABILITY_MINOR);
  NULLGPU_PROPERTY(multiProcessorCount, MULTIPROCESSOR_COUNT);
  NULLGPU_PROPERTY(pciBusID, PCI_BUS_ID);
  NULLGPU_PROPERTY(warpSize, WARP_SIZE);
  NULLGPU_PROPERTY(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
  NULLGPU_PROPERTY(maxThreadsDim[0], MAX_BLOCK_DIM_X);
  NULLGPU_PROPERTY(maxThreadsDim[1], MAX_BLOCK_DIM_Y);
  NULLGPU_PROPERTY(maxThreadsDim[2], MAX_BLOCK_DIM_Z);
  NULLGPU_PROPERTY(maxGridSize[0], MAX_GRID_DIM_X);
  NULLGPU_PROPERTY(maxGridSize[1], MAX_GRID_DIM_Y);
  NULLGPU_PROPERTY(maxGridSize[2], MAX_GRID_DIM_Z);
  NULLGPU_PROPERTY(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR);
  NULLGPU_PROPERTY(maxBlocksPerMultiProcessor, MAX_BLOCKS_PER_MULTIPROCESSOR);
  NULLGPU_PROPERTY(regsPerBlock, MAX_REGISTERS_PER_BLOCK);
  NULLGPU_PROPERTY(regsPerMultiprocessor, MAX_REGISTERS_PER_MULTIPROCESSOR);
  NULLGPU_PROPERTY(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK);
  NULLGPU_PROPERTY(sharedMemPerBlockOptin, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  NULLGPU_PROPERTY(sharedMemPerMultiprocessor, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  NULLGPU_PROPERTY(reservedSharedMemPerBlock, RESERVED_SHARED_MEMORY_PER_BLOCK);
  NULLGPU_PROPERTY(totalConstMem, TOTAL_CONSTANT_MEMORY);
  NULLGPU_PROPERTY(memPitch, MAX_PITCH);
  NULLGPU_PROPERTY(textureAlignment, TEXTURE_ALIGNMENT);
  NULLGPU_PROPERTY(memoryBusWidth, GLOBAL_MEMORY_BUS_WIDTH);
  NULLGPU_PROPERTY(l2CacheSize, L2_CACHE_SIZE);
  NULLGPU_PROPERTY(asyncEngineCount, ASYNC_ENGINE_COUNT);
  NULLGPU_PROPERTY(canMapHostMemory, CAN_MAP_HOST_MEMORY);
  NULLGPU_PROPERTY(clusterLaunch, CLUSTER_LAUNCH);
  NULLGPU_PROPERTY(concurrentKernels, CONCURRENT_KERNELS);
  NULLGPU_PROPERTY(concurrentManagedAccess, CONCURRENT_MANAGED_ACCESS);
  NULLGPU_PROPERTY(cooperativeLaunch, COOPERATIVE_LAUNCH);
  NULLGPU_PROPERTY(hostRegisterSupported, HOST_REGISTER_SUPPORTED);
  NULLGPU_PROPERTY(managedMemory, MANAGED_MEMORY);
  NULLGPU_PROPERTY(memoryPoolsSupported, MEMORY_POOLS_SUPPORTED);
  NULLGPU_PROPERTY(streamPrioritiesSupported, STREAM_PRIORITIES_SUPPORTED);
  NULLGPU_PROPERTY(unifiedAddressing, UNIFIED_ADDRESSING);
#undef NULLGPU_PROPERTY
  return answer(properties, found);
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int capacity, int device) {
  start_driver();
  return static_cast<cudaError_t>(DRIVER(cuDeviceGetPCIBusId)(text, capacity, device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  start_driver();
  return static_cast<cudaError_t>(DRIVER(cuDeviceCanAccessPeer)(can_access, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return FORWARD(cuCtxEnablePeerAccess, primary_context(peer), flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return FORWARD(cuCtxGetStreamPriorityRange, least, greatest);
}

// These only signal a profiler, which sees them through its callbacks.
cudaError_t cudaProfilerStart() { return static_cast<cudaError_t>(ensure_context()); }
cudaError_t cudaProfilerStop() { return static_cast<cudaError_t>(ensure_context()); }

}  // namespace api
}  // namespace nullgpu
