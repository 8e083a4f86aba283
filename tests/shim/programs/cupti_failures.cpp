// Jobs for the tests of a CUPTI that fails, and of the driver calls that came last.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "tests/shim/programs/scenario.h"

namespace {

using Clock = std::chrono::steady_clock;

CUfunction kernel_named(const char* name) {
  char ptx[128];
  std::snprintf(ptx, sizeof ptx, ".version 8.0\n.entry %s(.param .u64 data) {}", name);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  CHECK(cuModuleLoadData(&module, ptx));
  CHECK(cuModuleGetFunction(&function, module, name));
  return function;
}

CUresult launch(CUfunction function, CUdeviceptr data) {
  void* arguments[] = {&data};
  return cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, nullptr, arguments, nullptr);
}

// Three micro-batches a step, and an evaluation after every tenth. Each step of the second half takes 2 ms
// more.
void train(int steps, bool backward_thread) {
  constexpr int kLayers = 3, kWidth = 128, kTokens = 64;
  const Gpu gpu;
  CUfunction adam = kernel_named("adamw_kernel");
  const auto forward = [&] {
    for (int layer = 1; layer <= kLayers; ++layer) {
      gpu.multiply(layer * kWidth, kTokens, kWidth);
      gpu.launch();
    }
  };
  const auto backward = [&] {
    if (backward_thread) pthread_setname_np(pthread_self(), "pt_autograd_0");
    gpu.use();
    const float one = 1;
    for (int layer = kLayers; layer >= 1; --layer) {
      CHECK(cublasSgemm(gpu.blas, CUBLAS_OP_N, CUBLAS_OP_T, kWidth, layer * kWidth, kTokens, &one,
                        as(gpu.first), kWidth, as(gpu.second), layer * kWidth, &one,
                        as(gpu.second + (1 << 25)), kWidth));
    }
  };
  for (int step = 0; step < steps; ++step) {
    for (int pass = 0; pass < 3; ++pass) {
      forward();
      backward_thread ? std::thread(backward).join() : backward();
    }
    CHECK(launch(adam, gpu.first));
    usleep(2 * step < steps ? 500 : 2500);
    CHECK(cuCtxSynchronize());
    for (int batch = 0; step % 10 == 9 && step + 1 < steps && batch < 4; ++batch) forward();
  }
}

CUgraphExec capture(const Gpu& gpu, CUstream stream, CUgraph& graph) {
  CUgraphExec executable = nullptr;
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  gpu.multiply(64, 64, 64);
  gpu.launch(stream);
  CHECK(cuStreamEndCapture(stream, &graph));
  CHECK(cuGraphInstantiate(&executable, graph, 0));
  return executable;
}

template <typename... Arguments>
CUresult call_by_name(const char* name, Arguments... arguments) {
  return reinterpret_cast<CUresult (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name))(arguments...);
}

}  // namespace

SCENARIO(trains_with_a_backward_thread) { train(number, true); }
SCENARIO(trains_on_one_thread) { train(number, false); }

SCENARIO(replays_a_graph) {
  const Gpu gpu;
  CUstream stream = Gpu::new_stream();
  CHECK(cublasSetStream(gpu.blas, stream));
  CUgraph graph = nullptr;
  CUgraphExec executable = capture(gpu, stream, graph);
  CUfunction adam = kernel_named("adamw_kernel");
  for (int step = 0; step < number; ++step) {
    CHECK(cuGraphLaunch(executable, stream));
    for (int layer = 1; layer <= 4; ++layer) gpu.multiply(128 * layer, 64, 64);
    CHECK(launch(adam, gpu.first));
    CHECK(cuCtxSynchronize());
    usleep(200);
  }
}

// One replay of a matmul of 64 rows, then two of 128.
SCENARIO(recaptures_a_graph) {
  const Gpu gpu;
  CUstream stream = Gpu::new_stream();
  CHECK(cublasSetStream(gpu.blas, stream));
  CUgraph graph = nullptr;
  CUgraphExec executable = capture(gpu, stream, graph);
  CHECK(cuGraphLaunch(executable, stream));
  CHECK(call_by_name("cuStreamBeginRecaptureToGraph", stream, CU_STREAM_CAPTURE_MODE_GLOBAL, graph, nullptr,
                     nullptr));
  gpu.multiply(128, 64, 64);
  gpu.launch(stream);
  CHECK(cuStreamEndCapture(stream, &graph));
  CUgraphExecUpdateResultInfo update{};
  CHECK(cuGraphExecUpdate(executable, graph, &update));
  for (int replay = 0; replay < 2; ++replay) CHECK(cuGraphLaunch(executable, stream));
  CHECK(cuCtxSynchronize());
}

SCENARIO(copies_in_batches) {
  const Gpu gpu;
  CUstream stream = Gpu::new_stream();
  std::vector<char> host(4096);
  const auto on_host = reinterpret_cast<CUdeviceptr>(host.data());
  std::array to{gpu.first, gpu.second}, from{on_host, gpu.first};
  std::array<size_t, 2> sizes{100, 200};
  CUmemcpyAttributes attributes{CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  size_t first = 0;
  CHECK(cuMemcpyBatchAsync(to.data(), from.data(), sizes.data(), 2, &attributes, &first, 1, stream));
  CUDA_MEMCPY3D_BATCH_OP box{.src = {CU_MEMCPY_OPERAND_TYPE_POINTER, {{gpu.first}}},
                             .dst = {CU_MEMCPY_OPERAND_TYPE_POINTER, {{gpu.second}}},
                             .extent = {30, 10, 1}};
  CHECK(cuMemcpy3DBatchAsync(1, &box, 0, stream));
  CHECK(call_by_name("cuMemcpyWithAttributesAsync", on_host, gpu.first, size_t{400}, &attributes, stream));
  box.extent.width = 50;
  CHECK(call_by_name("cuMemcpy3DWithAttributesAsync", &box, 0ULL, stream));
  gpu.launch(stream);
  CHECK(cuCtxSynchronize());
}

// NULLGPU_KERNEL_FAULT makes `culprit` fault, after `number` kernels that finish.
SCENARIO(faults_after_finished_kernels) {
  const Gpu gpu;
  CUfunction early = kernel_named("early"), culprit = kernel_named("culprit"), late = kernel_named("late");
  CHECK(launch(early, gpu.first));
  CHECK(cuCtxSynchronize());
  wait_for_test();
  for (int count = 0; count < number; ++count) gpu.launch();
  CHECK(launch(culprit, gpu.first));
  launch(late, gpu.first);
  CHECK(cuCtxSynchronize());
}

SCENARIO(launches_for_seconds) {
  const Gpu gpu;
  for (const auto end = Clock::now() + std::chrono::seconds(number); Clock::now() < end; usleep(1000))
    gpu.launch();
  CHECK(cuCtxSynchronize());
}

SCENARIO(launches_cooperatively) {
  Gpu gpu;
  gpu.launch();
  void* arguments[] = {&gpu.first};
  CHECK(cuLaunchCooperativeKernel(kernel_named("together"), 1, 1, 1, 32, 1, 1, 0, nullptr, arguments));
  CHECK(cuCtxSynchronize());
}
