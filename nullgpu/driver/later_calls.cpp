// Calls that CUDA 13.0's headers do not declare, and so are not generated. They work where the quirk
// driver_version is 13020 or more.
#include "nullgpu/common/settings.h"
#include "nullgpu/driver/driver.h"

#include "fastmon/later_driver_calls.h"

// The label avoids a clash with a later toolkit's declaration of the name.
#define LATER(name, ...)                                                                \
  __attribute__((visibility("default"))) CUresult name##_later(__VA_ARGS__) asm(#name); \
  CUresult name##_later(__VA_ARGS__)

namespace nullgpu {

namespace api {
decltype(::cuMemcpyAsync) cuMemcpyAsync;
decltype(::cuMemcpy3DBatchAsync_v2) cuMemcpy3DBatchAsync_v2;
decltype(::cuFuncGetParamInfo) cuFuncGetParamInfo;
decltype(::cuKernelGetParamInfo) cuKernelGetParamInfo;
}  // namespace api

namespace {

using namespace fastmon::later;

CUresult if_recent(const auto& body) {
  constexpr uint64_t kCuda13_2 = 13020;
  if (settings().quirks.driver_version < kCuda13_2) return CUDA_ERROR_NOT_SUPPORTED;
  return status_of(body);
}

template <class Parameters>
CUresult traced(const char* name, Parameters parameters, const auto& body) {
  return enter(Parameters::kCallbackId, name, nullptr, parameters, [&] { return if_recent(body); });
}

template <class Handle>
CUresult count_parameters(CUresult (*describe)(Handle, size_t, size_t*, size_t*), Handle kernel,
                          size_t* count) {
  return if_recent([&] {
    size_t found = 0, offset = 0;
    while (describe(kernel, found, &offset, nullptr) == CUDA_SUCCESS) ++found;
    return answer(count, found);
  });
}

}  // namespace

LATER(cuMemcpyWithAttributesAsync, CUdeviceptr to, CUdeviceptr from, size_t bytes,
      CUmemcpyAttributes* attributes, CUstream stream) {
  return traced("cuMemcpyWithAttributesAsync",
                cuMemcpyWithAttributesAsync_params{to, from, bytes, attributes, stream},
                [&] { return api::cuMemcpyAsync(to, from, bytes, stream); });
}

LATER(cuMemcpy3DWithAttributesAsync, CUDA_MEMCPY3D_BATCH_OP* copy, unsigned long long flags,
      CUstream stream) {
  return traced("cuMemcpy3DWithAttributesAsync", cuMemcpy3DWithAttributesAsync_params{copy, flags, stream},
                [&] { return api::cuMemcpy3DBatchAsync_v2(1, copy, flags, stream); });
}

LATER(cuStreamBeginRecaptureToGraph, CUstream stream, CUstreamCaptureMode mode, CUgraph graph, void* callback,
      void* data) {
  return traced("cuStreamBeginRecaptureToGraph",
                cuStreamBeginRecaptureToGraph_params{stream, mode, graph, callback, data},
                [&] { return begin_recapture(stream, graph); });
}

LATER(cuFuncGetParamCount, CUfunction function, size_t* count) {
  return count_parameters(api::cuFuncGetParamInfo, function, count);
}

LATER(cuKernelGetParamCount, CUkernel kernel, size_t* count) {
  return count_parameters(api::cuKernelGetParamInfo, kernel, count);
}

}  // namespace nullgpu
