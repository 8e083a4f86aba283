// Ways in which programs reach NVIDIA's libraries, and in which those answer, that a profiler can trip over.
#include <nccl.h>
#include <pthread.h>

#include <cstdio>
#include <thread>
#include <vector>

#include "tests/shim/programs/scenario.h"

namespace {

CUfunction load_kernel(const char* ptx, const char* name) {
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  CHECK(cuLibraryLoadData(&library, ptx, nullptr, nullptr, 0, nullptr, nullptr, 0));
  CHECK(cuLibraryGetKernel(&kernel, library, name));
  return reinterpret_cast<CUfunction>(kernel);
}

}  // namespace

// As the runtime does it: a CUkernel, through the per-thread variant that cuGetProcAddress gives. The
// arguments are overwritten as soon as the launch returns.
SCENARIO(launches_indirectly) {
  const Gpu gpu;
  void* address = nullptr;
  CHECK(cuGetProcAddress("cuLaunchKernel", &address, CUDA_VERSION,
                         CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, nullptr));
  CUfunction kernel = load_kernel(".version 8.0\n.entry indirect(.param .u64 a) {}", "indirect");
  CUdeviceptr argument = gpu.first;
  void* arguments[] = {&argument};
  CHECK(reinterpret_cast<decltype(&cuLaunchKernel)>(address)(kernel, 1, 1, 1, 32, 1, 1, 0, nullptr, arguments,
                                                             nullptr));
  argument = gpu.second;
  arguments[0] = nullptr;
  CHECK(cuCtxSynchronize());
}

SCENARIO(starts_on_many_threads) {
  // The thread sanitizer cannot see that the driver makes the others wait for the first.
  pthread_barrier_t started;
  pthread_barrier_init(&started, nullptr, 8);
  std::vector<std::jthread> threads(8);
  for (int device = 0; device < 8; ++device) {
    threads[device] = std::jthread([&, device] {
      CHECK(cuInit(0));
      pthread_barrier_wait(&started);
      Gpu(device).launch();
      CHECK(cuCtxSynchronize());
    });
  }
}

// The second matmul takes minutes.
SCENARIO(leaves_work_unfinished) {
  const Gpu gpu;
  gpu.multiply(8, 8, 8);
  CHECK(cuCtxSynchronize());
  gpu.multiply(1 << 17, 1 << 17, 1 << 17);
}

SCENARIO(replays_a_matmul) {
  const Gpu gpu;
  CUstream stream = Gpu::new_stream();
  CHECK(cublasSetStream(gpu.blas, stream));
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  gpu.multiply(64, 128, 256);
  gpu.launch(stream);
  CUgraph captured = nullptr;
  CHECK(cuStreamEndCapture(stream, &captured));
  CUgraphExec executable = nullptr;
  CHECK(cuGraphInstantiate(&executable, captured, 0));
  for (int replay = 0; replay < number; ++replay) CHECK(cuGraphLaunch(executable, stream));
  CHECK(cuCtxSynchronize());
}

// No kernel, one, and the several of a matmul that is split along k. The last is on the backward thread.
SCENARIO(multiplies_in_any_number_of_kernels) {
  const Gpu gpu;
  gpu.multiply(8, 0, 8);
  gpu.multiply(8, 8, 8);
  std::jthread([&] {
    pthread_setname_np(pthread_self(), "pt_autograd_0");
    gpu.use();
    gpu.multiply(16, 16, 1 << 16);
  }).join();
}

SCENARIO(communicates_alone) {
  const Gpu gpu;
  ncclComm_t world = nullptr;
  CHECK(ncclCommInitAll(&world, 1, nullptr));
  for (const CUdeviceptr result : {gpu.first, gpu.second})
    CHECK(ncclAllReduce(as(gpu.first), as(result), 10, ncclFloat32, ncclSum, world, nullptr));
  CHECK(ncclAllReduce(as(gpu.first), as(gpu.first), 0, ncclFloat32, ncclSum, world, nullptr));
  std::printf("a bad root gave %d\n", ncclBcast(as(gpu.first), 1, ncclFloat32, 5, world, nullptr));
  CHECK(cuCtxSynchronize());
  CHECK(ncclCommDestroy(world));
}

SCENARIO(multiplies_without_a_library) {
  const Gpu gpu;
  CUfunction kernel = load_kernel(".version 8.0\n.entry cutlass_80_tensorop_bf16_s16816gemm() {}",
                                  "cutlass_80_tensorop_bf16_s16816gemm");
  for (int i = 0; i < 10; ++i) {
    gpu.multiply(512, 512, 512);
    CHECK(cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, nullptr, nullptr, nullptr));
    gpu.launch();
    CHECK(cuCtxSynchronize());
  }
}
