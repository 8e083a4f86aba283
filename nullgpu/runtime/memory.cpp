// Allocations and copies.
#include "nullgpu/runtime/runtime.h"

namespace nullgpu {
namespace {

CUdeviceptr* as_address(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

char* within_symbol(const void* symbol, size_t offset, size_t bytes) {
  const Symbol found = find_symbol(symbol);
  require(offset <= found.bytes && bytes <= found.bytes - offset, cudaErrorInvalidValue);
  return found.address + offset;
}

CUDA_MEMCPY2D rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                   size_t height) {
  require(width <= to_pitch && width <= from_pitch, cudaErrorInvalidPitchValue);
  return {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
          .srcDevice = to_address(from),
          .srcPitch = from_pitch,
          .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
          .dstDevice = to_address(to),
          .dstPitch = to_pitch,
          .WidthInBytes = width,
          .Height = height};
}

}  // namespace

namespace api {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return FORWARD(cuMemGetInfo, free, total); }

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  check(answer(pointer, nullptr));
  return bytes > 0 ? FORWARD(cuMemAlloc, as_address(pointer), bytes)
                   : static_cast<cudaError_t>(ensure_context());
}

cudaError_t cudaMallocPitch(void** pointer, size_t* pitch, size_t width, size_t height) {
  return FORWARD(cuMemAllocPitch, as_address(pointer), pitch, width, height, 4);
}

cudaError_t cudaMallocManaged(void** pointer, size_t bytes, unsigned flags) {
  return FORWARD(cuMemAllocManaged, as_address(pointer), bytes, flags);
}

cudaError_t cudaMemPrefetchAsync(const void* pointer, size_t bytes, cudaMemLocation location, unsigned flags,
                                 cudaStream_t stream) {
  return FORWARD(cuMemPrefetchAsync, to_address(pointer), bytes, std::bit_cast<CUmemLocation>(location),
                 flags, stream);
}

cudaError_t cudaFree(void* pointer) {
  return pointer != nullptr ? FORWARD(cuMemFree, to_address(pointer))
                            : static_cast<cudaError_t>(ensure_context());
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  return FORWARD(cuMemHostAlloc, pointer, bytes, flags);
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return api::cudaHostAlloc(pointer, bytes, 0); }
cudaError_t cudaFreeHost(void* pointer) { return FORWARD(cuMemFreeHost, pointer); }
cudaError_t cudaHostUnregister(void* pointer) { return FORWARD(cuMemHostUnregister, pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned flags) {
  return FORWARD(cuMemHostRegister, pointer, bytes, flags);
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
  return FORWARD(cuMemHostGetDevicePointer, as_address(on_device), on_host, flags);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  check(DRIVER(cuInit)(0));
  const auto get = [&](void* value, CUpointer_attribute attribute) {
    return DRIVER(cuPointerGetAttribute)(value, attribute, to_address(pointer)) == CUDA_SUCCESS;
  };
  cudaPointerAttributes found{cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr,
                              const_cast<void*>(pointer)};
  if (get(&found.type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)) {
    unsigned managed = 0;
    if (get(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED) && managed != 0) found.type = cudaMemoryTypeManaged;
    get(&found.device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    found.devicePointer = found.hostPointer;
    if (found.type == cudaMemoryTypeDevice) found.hostPointer = nullptr;
  }
  return answer(attributes, found);
}

cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t stream) {
  return FORWARD(cuMemAllocAsync, as_address(pointer), bytes, stream);
}

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
  return FORWARD(cuMemAllocFromPoolAsync, as_address(pointer), bytes, pool, stream);
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return FORWARD(cuMemFreeAsync, to_address(pointer), stream);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  return FORWARD(cuDeviceGetDefaultMemPool, pool, device);
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  return FORWARD(cuDeviceGetMemPool, pool, device);
}
cudaError_t cudaDeviceSetMemPool(int device, cudaMemPool_t pool) {
  return FORWARD(cuDeviceSetMemPool, device, pool);
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { return FORWARD(cuMemPoolDestroy, pool); }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) {
  return FORWARD(cuMemPoolTrimTo, pool, keep);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return FORWARD(cuMemPoolCreate, pool, reinterpret_cast<const CUmemPoolProps*>(properties));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  return FORWARD(cuMemPoolGetAttribute, pool, static_cast<CUmemPool_attribute>(attribute), value);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  return FORWARD(cuMemPoolSetAttribute, pool, static_cast<CUmemPool_attribute>(attribute), value);
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* access, size_t count) {
  return FORWARD(cuMemPoolSetAccess, pool, reinterpret_cast<const CUmemAccessDesc*>(access), count);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  switch (kind) {
    case cudaMemcpyHostToDevice:
      return FORWARD(cuMemcpyHtoD, to_address(to), from, bytes);
    case cudaMemcpyDeviceToHost:
      return FORWARD(cuMemcpyDtoH, to, to_address(from), bytes);
    case cudaMemcpyDeviceToDevice:
      return FORWARD(cuMemcpyDtoD, to_address(to), to_address(from), bytes);
    default:
      return FORWARD(cuMemcpy, to_address(to), to_address(from), bytes);
  }
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  switch (kind) {
    case cudaMemcpyHostToDevice:
      return FORWARD(cuMemcpyHtoDAsync, to_address(to), from, bytes, stream);
    case cudaMemcpyDeviceToHost:
      return FORWARD(cuMemcpyDtoHAsync, to, to_address(from), bytes, stream);
    case cudaMemcpyDeviceToDevice:
      return FORWARD(cuMemcpyDtoDAsync, to_address(to), to_address(from), bytes, stream);
    default:
      return FORWARD(cuMemcpyAsync, to_address(to), to_address(from), bytes, stream);
  }
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return api::cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* sizes, size_t count,
                                 cudaMemcpyAttributes* attributes, size_t* indices, size_t attribute_count,
                                 cudaStream_t stream) {
  return FORWARD(cuMemcpyBatchAsync, reinterpret_cast<CUdeviceptr*>(const_cast<void**>(to)),
                 reinterpret_cast<CUdeviceptr*>(const_cast<const void**>(from)), const_cast<size_t*>(sizes),
                 count, reinterpret_cast<CUmemcpyAttributes*>(attributes), indices, attribute_count, stream);
}

cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                         size_t height, cudaMemcpyKind) {
  const CUDA_MEMCPY2D copy = rows(to, to_pitch, from, from_pitch, width, height);
  return FORWARD(cuMemcpy2D, &copy);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind, cudaStream_t stream) {
  const CUDA_MEMCPY2D copy = rows(to, to_pitch, from, from_pitch, width, height);
  return FORWARD(cuMemcpy2DAsync, &copy, stream);
}

cudaError_t cudaGetSymbolAddress(void** pointer, const void* symbol) {
  return answer(pointer, find_symbol(symbol).address);
}

cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset,
                               cudaMemcpyKind kind) {
  return api::cudaMemcpy(within_symbol(symbol, offset, bytes), from, bytes, kind);
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset,
                                 cudaMemcpyKind kind) {
  return api::cudaMemcpy(to, within_symbol(symbol, offset, bytes), bytes, kind);
}

cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return FORWARD(cuMemsetD8, to_address(pointer), value, bytes);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  return FORWARD(cuMemsetD8Async, to_address(pointer), value, bytes, stream);
}

}  // namespace api
}  // namespace nullgpu
