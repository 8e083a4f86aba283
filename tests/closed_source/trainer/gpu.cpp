#include "tests/closed_source/trainer/gpu.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

// The kernels are loaded as PTX, since a program that links no runtime cannot use nvcc's launch syntax.
asm(".pushsection .rodata\n.local trainer_ptx\ntrainer_ptx: .incbin \"" PTX_FILE "\"\n.byte 0\n.popsection");
extern "C" const char trainer_ptx[];

#define DRIVER(name, ...)                                                                \
  do {                                                                                   \
    static const auto found = reinterpret_cast<decltype(&name)>(driver_function(#name)); \
    check(#name, found(__VA_ARGS__));                                                    \
  } while (false)

namespace {

void* driver_function(const char* name) {
  void* function = nullptr;
  CALL(cudaGetDriverEntryPointByVersion, name, &function, 12000, cudaEnableDefault, nullptr);
  return function;
}

class Layout {
 public:
  explicit Layout(const Matrix& matrix) {
    CALL(cublasLtMatrixLayoutCreate, &handle, CUDA_R_32F, matrix.rows, matrix.columns, matrix.rows);
  }
  ~Layout() { CALL(cublasLtMatrixLayoutDestroy, handle); }

  cublasLtMatrixLayout_t handle = nullptr;
};

template <typename Value>
void set(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t attribute, Value value) {
  CALL(cublasLtMatmulDescSetAttribute, matmul, attribute, static_cast<const void*>(&value), sizeof(Value));
}

}  // namespace

#ifdef THROUGH_HANDLES
void* look_up(const char* name) {
  const std::string_view text = name;
  const char* library = text.starts_with("cuda")     ? "libcudart.so.13"
                        : text.starts_with("cublas") ? "libcublasLt.so.13"
                                                     : "libnccl.so.2";
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (const char* error = dlerror()) check(error, 1);
  return function;
}
#endif

void check(const char* what, int status) {
  if (status == 0) return;
  std::fprintf(stderr, "trainer: %s failed with %d\n", what, status);
  std::exit(1);
}

Gpu::Gpu(int device) {
  CALL(cudaSetDevice, device);
  CALL(cudaStreamCreate, &stream);
  CALL(cublasLtCreate, &cublas_);
  CUmodule module = nullptr;
  DRIVER(cuModuleLoadData, &module, trainer_ptx);
  constexpr int kKernels = 11;
  for (int kernel = 0; kernel < kKernels; ++kernel)
    DRIVER(cuModuleGetFunction, &kernels_.emplace_back(), module, ("k" + std::to_string(kernel)).c_str());
}

float* Gpu::allocate(int64_t numbers) {
  void* data = nullptr;
  check("cudaMalloc", FUNCTION(cudaError_t(*)(void**, size_t), cudaMalloc)(&data, numbers * sizeof(float)));
  device_bytes += numbers * int64_t{sizeof(float)};
  clear(static_cast<float*>(data), numbers);
  return static_cast<float*>(data);
}

void Gpu::clear(float* data, int64_t numbers) const {
  CALL(cudaMemsetAsync, data, 0, numbers * sizeof(float), stream);
}

void Gpu::multiply(const Matrix& out, const Matrix& a, const Matrix& b, const float* bias, bool accumulate) {
  cublasLtMatmulDesc_t matmul = nullptr;
  CALL(cublasLtMatmulDescCreate, &matmul, CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F);
  set(matmul, CUBLASLT_MATMUL_DESC_TRANSA, a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(matmul, CUBLASLT_MATMUL_DESC_TRANSB, b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (bias != nullptr) {
    set(matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  const Layout a_layout(a), b_layout(b), out_layout(out);
  const float alpha = 1, beta = accumulate ? 1 : 0;
  CALL(cublasLtMatmul, cublas_, matmul, &alpha, a.data, a_layout.handle, b.data, b_layout.handle, &beta,
       out.data, out_layout.handle, out.data, out_layout.handle, nullptr, nullptr, 0, stream);
  CALL(cublasLtMatmulDescDestroy, matmul);
  flops += 2 * out.size() * (a.transposed ? a.rows : a.columns);
}

void Gpu::launch_with(int kernel, int64_t count, void** arguments) const {
  constexpr unsigned kThreads = 128;
  const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
  DRIVER(cuLaunchKernel, kernels_[kernel], blocks, 1, 1, kThreads, 1, 1, 0, stream, arguments, nullptr);
}
