// What the shim adds to one wrapped GEMM. Usage, after `scripts/build gemm_benchmark`:
//   LD_PRELOAD=build/lib/libfastmon.so NULLGPU_INSTANT=1 build/tests/closed_source/gemm_benchmark
// Short rounds of the wrapper and of the library's own function take turns, and the fastest of each counts.
// The shim sees the launch in both, so the difference is the wrapper with its record.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kRounds = 200, kCalls = 200, kSide = 256;

template <typename Function, typename... Arguments>
void compare(const char* name, const char* library, Function* wrapped, Arguments... arguments) {
  // A lookup by version passes over the shim, and one by handle gets its stand-in.
  void* handle = dlopen(library, RTLD_NOW);
  Function* const ways[] = {reinterpret_cast<Function*>(dlvsym(handle, name, library)), wrapped,
                            reinterpret_cast<Function*>(dlsym(handle, name))};
  double fastest_ns[] = {1e9, 1e9, 1e9};
  for (int round = 0; round < 3 * kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) {
      if (ways[round % 3](arguments...) != CUBLAS_STATUS_SUCCESS) std::abort();
    }
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    fastest_ns[round % 3] = std::min(fastest_ns[round % 3], taken.count() / kCalls);
    usleep(2000);  // Lets the writer keep up, since a dropped record costs less.
  }
  std::printf("%-16s unwrapped %4.0f ns, wrapped %+4.0f ns, through dlsym %+4.0f ns\n", name, fastest_ns[0],
              fastest_ns[1] - fastest_ns[0], fastest_ns[2] - fastest_ns[0]);
}

}  // namespace

int main() {
  float* data = nullptr;
  cudaMalloc(&data, sizeof(float) * 2 * kSide * kSide);
  float* out = data + ptrdiff_t{kSide} * kSide;
  const float one = 1;

  cublasHandle_t classic = nullptr;
  cublasCreate(&classic);
  compare("cublasSgemm_v2", "libcublas.so.13", cublasSgemm_v2, classic, CUBLAS_OP_T, CUBLAS_OP_N, kSide,
          kSide, kSide, &one, data, kSide, data, kSide, &one, out, kSide);

  cublasLtHandle_t light = nullptr;
  cublasLtMatmulDesc_t product = nullptr;
  cublasLtMatrixLayout_t square = nullptr;
  cublasLtCreate(&light);
  cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  cublasLtMatrixLayoutCreate(&square, CUDA_R_32F, kSide, kSide, kSide);
  compare("cublasLtMatmul", "libcublasLt.so.13", cublasLtMatmul, light, product, &one, data, square, data,
          square, &one, out, square, out, square, nullptr, nullptr, 0, nullptr);
}
