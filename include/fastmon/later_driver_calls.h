// Driver calls that came after CUDA 13.0, whose headers the project builds with. The numbers and layouts are
// those of CUPTI 13.5's cupti_driver_cbid.h and generated_cuda_meta.h.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace fastmon::later {

// Each call's twin for the per-thread default stream has the next number.
struct cuMemcpyWithAttributesAsync_params {
  static constexpr uint32_t kCallbackId = 837;

  CUdeviceptr dst, src;
  size_t size;
  CUmemcpyAttributes* attr;
  CUstream hStream;
};

struct cuMemcpy3DWithAttributesAsync_params {
  static constexpr uint32_t kCallbackId = 839;

  CUDA_MEMCPY3D_BATCH_OP* op;
  unsigned long long flags;
  CUstream hStream;
};

struct cuStreamBeginRecaptureToGraph_params {
  static constexpr uint32_t kCallbackId = 846;

  CUstream hStream;
  CUstreamCaptureMode mode;
  CUgraph hGraph;
  void *callbackFunc, *userData;
};

}  // namespace fastmon::later
