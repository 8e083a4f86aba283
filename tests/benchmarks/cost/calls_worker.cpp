// `calls_benchmark turns`: each line of input starts a round, which makes that many calls of each kind and
// answers with their nanoseconds apiece. A round ends with a wait, which marks it in the trace.
#include <cublasLt.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <vector>

#include "tests/benchmarks/cost/pretend_c10.h"
#include "tests/shim/programs/scenario.h"

namespace {

constexpr int kBurst = 200, kSide = 256;

// It spins, since a core that has idled slows whatever runs next.
void rest(int microseconds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(microseconds);
  while (std::chrono::steady_clock::now() < end) {
  }
}

// The median burst, which leaves out those that the system interrupted.
template <typename Call>
double time_ns(int calls, const Call& call) {
  std::vector<double> bursts;
  for (int made = 0; made < calls; made += kBurst) {
    const auto start = std::chrono::steady_clock::now();
    for (int number = 0; number < kBurst; ++number) call(number);
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    bursts.push_back(taken.count() / kBurst);
    rest(500);  // Lets the writer keep up, since a dropped record costs less.
  }
  std::ranges::sort(bursts);
  return bursts[bursts.size() / 2];
}

}  // namespace

SCENARIO(turns) {
  const Gpu gpu;
  const float one = 1;
  cublasLtHandle_t light = nullptr;
  cublasLtMatmulDesc_t matmul = nullptr;
  cublasLtMatrixLayout_t square = nullptr;
  CHECK(cublasLtCreate(&light));
  CHECK(cublasLtMatmulDescCreate(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  CHECK(cublasLtMatrixLayoutCreate(&square, CUDA_R_32F, kSide, kSide, kSide));
  float *in = as(gpu.first), *out = as(gpu.second);

  const auto launch = [&](int) { gpu.launch(); };
  const auto allocator_event = [&](int call) {
    const int64_t bytes = call % 2 == 0 ? 512 : -512;
    c10::reportMemoryUsageToProfiler(in, bytes, bytes > 0 ? 512 : 0, 1 << 26, {.type = 1, .index = 0});
  };
  const auto classic_gemm = [&](int) { gpu.multiply(kSide, kSide, kSide); };
  const auto light_gemm = [&](int) {
    CHECK(cublasLtMatmul(light, matmul, &one, in, square, in, square, &one, out, square, out, square, nullptr,
                         nullptr, 0, nullptr));
  };
  for (int calls = 0; std::cin >> calls;) {
    std::printf(R"({"launch": %f, )", time_ns(calls, launch));
    std::printf(R"("allocator_event": %f, )", time_ns(calls, allocator_event));
    std::printf(R"("cublasSgemm": %f, )", time_ns(calls, classic_gemm));
    std::printf(R"("cublasLtMatmul": %f})", time_ns(calls, light_gemm));
    CHECK(cuStreamSynchronize(nullptr));
    rest(30'000);  // The writer's work on this round must not fall into another process's.
    std::puts("");
  }
}
