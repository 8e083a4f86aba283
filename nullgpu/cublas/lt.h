// What cuBLASLt keeps in its descriptors, which callers may also place on their own stacks.
#pragma once

#include <cublasLt.h>

#include <array>

#include "nullgpu/common/support.h"

namespace nullgpu {

const char* status_name(cublasStatus_t code);

struct MatrixLayout {
  cudaDataType type;
  int32_t order = CUBLASLT_ORDER_COL;
  uint64_t rows = 0;
  uint64_t columns = 0;
  int64_t leading_dimension = 0;
  int32_t batch_count = 1;
  int32_t batch_mode = 0;
  int64_t batch_stride = 0;
  int64_t plane_offset = 0;
};

// The attributes that the model reads. The rest follow in the descriptor, and are only remembered.
struct MatmulDescription {
  cublasComputeType_t compute_type;
  cudaDataType scale_type;
  int32_t pointer_mode = 0;
  cublasOperation_t transpose_a = CUBLAS_OP_N;
  cublasOperation_t transpose_b = CUBLAS_OP_N;
  cublasOperation_t transpose_c = CUBLAS_OP_N;
  int32_t fill_mode = CUBLAS_FILL_MODE_FULL;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
};

inline void require_valid(bool condition) { require(condition, CUBLAS_STATUS_INVALID_VALUE); }

template <class Contents, class Opaque>
const Contents& contents_of(const Opaque* descriptor) {
  static_assert(sizeof(Contents) <= sizeof(Opaque));
  require_valid(descriptor != nullptr);
  return *reinterpret_cast<const Contents*>(descriptor);
}

// Set in the last word of a descriptor that cuBLAS made, whose products the log names differently.
inline uint64_t& from_classic_api(cublasLtMatmulDescOpaque_t& descriptor) {
  return std::end(descriptor.data)[-1];
}

struct LoggedMatmul {
  cublasLtMatmulDesc_t descriptor;
  std::array<std::pair<const void*, cublasLtMatrixLayout_t>, 4> matrices;  // A, B, C and D.
  const void* beta;
  const void* workspace;
  size_t workspace_bytes;
  cudaStream_t stream;
};

// Writes the trace line of cuBLASLt's log, if that is on.
void log_matmul(const LoggedMatmul& call);

}  // namespace nullgpu
