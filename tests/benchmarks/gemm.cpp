// What the shim adds to one wrapped GEMM. Usage, after `scripts/build gemm_benchmark`:
//   LD_PRELOAD=build/lib/libfastmon.so NULLGPU_INSTANT=1 build/tests/closed_source/gemm_benchmark
// Short rounds of each way take turns, and the fastest round counts. The shim sees the launch in all of them,
// so the difference is the wrapper with its record. A classic call cannot be made unwrapped, since it ends in
// cublasLtMatmul; its figure therefore includes the library's own translation.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>

namespace {

constexpr int kRounds = 200, kCalls = 200, kSide = 256;

struct Way {
  const char* name;
  std::function<cublasStatus_t()> multiply;
  double fastest_ns = 1e9;
};

void time_round(Way& way) {
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < kCalls; ++call) {
    if (way.multiply() != CUBLAS_STATUS_SUCCESS) std::abort();
  }
  const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
  way.fastest_ns = std::min(way.fastest_ns, taken.count() / kCalls);
  usleep(2000);  // Lets the writer keep up, since a dropped record costs less.
}

}  // namespace

int main() {
  float* in = nullptr;
  cudaMalloc(&in, sizeof(float) * 2 * kSide * kSide);
  float* out = in + ptrdiff_t{kSide} * kSide;
  const float one = 1;
  cublasHandle_t classic = nullptr;
  cublasLtHandle_t light = nullptr;
  cublasLtMatmulDesc_t product = nullptr;
  cublasLtMatrixLayout_t square = nullptr;
  cublasCreate(&classic);
  cublasLtCreate(&light);
  cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  cublasLtMatrixLayoutCreate(&square, CUDA_R_32F, kSide, kSide, kSide);

  const auto through = [=](void* function) {
    return [=] {
      return reinterpret_cast<decltype(&cublasLtMatmul)>(function)(light, product, &one, in, square, in,
                                                                   square, &one, out, square, out, square,
                                                                   nullptr, nullptr, 0, nullptr);
    };
  };
  // A lookup by version passes over the shim, and one by handle gets its stand-in.
  constexpr const char* kLibrary = "libcublasLt.so.13";
  void* library = dlopen(kLibrary, RTLD_NOW);
  Way ways[] = {{"cublasLtMatmul, unwrapped", through(dlvsym(library, "cublasLtMatmul", kLibrary))},
                {"cublasLtMatmul", through(reinterpret_cast<void*>(cublasLtMatmul))},
                {"cublasLtMatmul, through dlsym", through(dlsym(library, "cublasLtMatmul"))},
                {"cublasSgemm", [=] {
                   return cublasSgemm(classic, CUBLAS_OP_N, CUBLAS_OP_N, kSide, kSide, kSide, &one, in, kSide,
                                      in, kSide, &one, out, kSide);
                 }}};
  for (int round = 0; round < kRounds; ++round) std::ranges::for_each(ways, time_round);
  for (const Way& way : ways)
    std::printf("%-30s %4.0f ns %+5.0f ns\n", way.name, way.fastest_ns, way.fastest_ns - ways[0].fastest_ns);
}
