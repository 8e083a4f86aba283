// cuBLASLt's descriptors. Their getters and setters demand each attribute's exact size.
#include <array>
#include <cstring>
#include <new>
#include <span>

#include "nullgpu/cublas/lt.h"

namespace nullgpu {
namespace {

struct Attribute {
  int id;
  size_t bytes;
  int64_t initial = 0;
};

// Each table is in the order of the descriptor's fields, which are naturally aligned.
constexpr auto kLayoutAttributes = std::to_array<Attribute>({
    {CUBLASLT_MATRIX_LAYOUT_TYPE, 4},
    {CUBLASLT_MATRIX_LAYOUT_ORDER, 4},
    {CUBLASLT_MATRIX_LAYOUT_ROWS, 8},
    {CUBLASLT_MATRIX_LAYOUT_COLS, 8},
    {CUBLASLT_MATRIX_LAYOUT_LD, 8},
    {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 4},
    {CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, 4},
    {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 8},
    {CUBLASLT_MATRIX_LAYOUT_PLANE_OFFSET, 8},
});

constexpr auto kMatmulAttributes = std::to_array<Attribute>({
    {CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, 4},
    {CUBLASLT_MATMUL_DESC_SCALE_TYPE, 4},
    {CUBLASLT_MATMUL_DESC_POINTER_MODE, 4},
    {CUBLASLT_MATMUL_DESC_TRANSA, 4},
    {CUBLASLT_MATMUL_DESC_TRANSB, 4},
    {CUBLASLT_MATMUL_DESC_TRANSC, 4},
    {CUBLASLT_MATMUL_DESC_FILL_MODE, 4},
    {CUBLASLT_MATMUL_DESC_EPILOGUE, 4},
    {CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, 8},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, 8},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, 8},
    {CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE, 8},
    {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_C_SCALE_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_D_OUT_SCALE_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_SCALE_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_EMULATION_DESCRIPTOR, 8},
    {CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 4},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, 4, -1},
    {CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, 4, -1},
    {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, 4},
    {CUBLASLT_MATMUL_DESC_B_SCALE_MODE, 4},
    {CUBLASLT_MATMUL_DESC_C_SCALE_MODE, 4},
    {CUBLASLT_MATMUL_DESC_D_SCALE_MODE, 4},
    {CUBLASLT_MATMUL_DESC_D_OUT_SCALE_MODE, 4},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_SCALE_MODE, 4},
    {CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1},
});

constexpr auto kPreferenceAttributes = std::to_array<Attribute>({
    {CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8},
    {CUBLASLT_MATMUL_PREF_IMPL_MASK, 8, -1},
    {CUBLASLT_MATMUL_PREF_SEARCH_MODE, 4},
    {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 4, CUBLASLT_REDUCTION_SCHEME_MASK},
    {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 4, 256},
    {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 4, 256},
    {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 4, 256},
    {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 4, 256},
    {CUBLASLT_MATMUL_PREF_MAX_WAVES_COUNT, 4},
});

std::span<char> field(void* descriptor, std::span<const Attribute> attributes, int id) {
  require_valid(descriptor != nullptr);
  char* at = static_cast<char*>(descriptor);
  for (const Attribute& attribute : attributes) {
    if (attribute.id == id) return {at, attribute.bytes};
    at += attribute.bytes;
  }
  throw Failure{CUBLAS_STATUS_INVALID_VALUE};
}

cublasStatus_t set(std::span<char> field, const void* value, size_t bytes) {
  require_valid(value != nullptr && bytes == field.size());
  std::memcpy(field.data(), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

// With no buffer, this only gives the size.
cublasStatus_t get(std::span<char> field, void* value, size_t bytes, size_t* written) {
  require_valid(bytes == 0 ? written != nullptr : value != nullptr && bytes == field.size());
  if (bytes > 0) std::memcpy(value, field.data(), bytes);
  if (written != nullptr) *written = field.size();
  return CUBLAS_STATUS_SUCCESS;
}

std::span<const Attribute> attributes_of(cublasLtMatrixLayout_t) { return kLayoutAttributes; }
std::span<const Attribute> attributes_of(cublasLtMatmulDesc_t) { return kMatmulAttributes; }
std::span<const Attribute> attributes_of(cublasLtMatmulPreference_t) { return kPreferenceAttributes; }

template <class Opaque, class... Contents>
cublasStatus_t initialize(Opaque* descriptor, size_t bytes, const Contents&... contents) {
  require(descriptor != nullptr && bytes >= sizeof(Opaque), CUBLAS_STATUS_ALLOC_FAILED);
  *descriptor = {};
  char* at = reinterpret_cast<char*>(descriptor);
  for (const Attribute& attribute : attributes_of(descriptor)) {
    std::memcpy(at, &attribute.initial, attribute.bytes);
    at += attribute.bytes;
  }
  (new (descriptor) Contents(contents), ...);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Opaque, class... Contents>
cublasStatus_t create(Opaque** descriptor, const Contents&... contents) {
  require_valid(descriptor != nullptr);
  return initialize(*descriptor = new Opaque, sizeof(Opaque), contents...);
}

template <class Opaque>
cublasStatus_t destroy(Opaque* descriptor) {
  delete descriptor;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

namespace api {

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return create(layout, MatrixLayout{type, CUBLASLT_ORDER_COL, rows, columns, leading});
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t bytes,
                                                 cudaDataType type, uint64_t rows, uint64_t columns,
                                                 int64_t leading) {
  return initialize(layout, bytes, MatrixLayout{type, CUBLASLT_ORDER_COL, rows, columns, leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t id, const void* value,
                                                size_t bytes) {
  return set(field(layout, kLayoutAttributes, id), value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t id, void* value, size_t bytes,
                                                size_t* written) {
  return get(field(layout, kLayoutAttributes, id), value, bytes, written);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmul, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return create(matmul, MatmulDescription{compute, scale});
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmul, size_t bytes,
                                               cublasComputeType_t compute, cudaDataType_t scale) {
  return initialize(matmul, bytes, MatmulDescription{compute, scale});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmul) { return destroy(matmul); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t id,
                                              const void* value, size_t bytes) {
  return set(field(matmul, kMatmulAttributes, id), value, bytes);
}

cublasStatus_t cublasLtMatmulDescGetAttribute(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t id,
                                              void* value, size_t bytes, size_t* written) {
  return get(field(matmul, kMatmulAttributes, id), value, bytes, written);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference);
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference, size_t bytes) {
  return initialize(preference, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t id,
                                                    const void* value, size_t bytes) {
  return set(field(preference, kPreferenceAttributes, id), value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceGetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t id, void* value,
                                                    size_t bytes, size_t* written) {
  return get(field(preference, kPreferenceAttributes, id), value, bytes, written);
}

}  // namespace api
}  // namespace nullgpu
