// Work of each kind that the shim records.
#include <cublasLt.h>
#include <nccl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "tests/shim/programs/scenario.h"

namespace {

cublasLtMatrixLayout_t layout(cudaDataType type, int rows, int columns, int32_t batch) {
  cublasLtMatrixLayout_t made = nullptr;
  CHECK(cublasLtMatrixLayoutCreate(&made, type, rows, columns, rows));
  CHECK(cublasLtMatrixLayoutSetAttribute(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch));
  return made;
}

// Runs `rank_main(rank, id)` in so many processes, none of which the environment tells its rank.
template <typename RankMain>
void fork_ranks(int size, RankMain rank_main) {
  ncclUniqueId id;
  CHECK(ncclGetUniqueId(&id));
  for (int rank = 0; rank < size; ++rank) {
    if (fork() != 0) continue;
    rank_main(rank, id);
    std::exit(0);
  }
  for (int status = 0; wait(&status) > 0;) CHECK(status);
}

void all_reduce(const Gpu& gpu, size_t count, ncclComm_t communicator) {
  CHECK(ncclAllReduce(as(gpu.second), as(gpu.second), count, ncclFloat32, ncclSum, communicator, nullptr));
}

// Three layers, as inference runs them.
void step(const Gpu& gpu) {
  gpu.use();
  for (const int width : {1024, 2048, 512}) {
    gpu.multiply(width, 2048, 1024);
    gpu.launch(nullptr, width);
  }
}

}  // namespace

// The test tells the matmuls apart by m.
SCENARIO(gemms) {
  const Gpu gpu;
  const cublasOperation_t n = CUBLAS_OP_N, t = CUBLAS_OP_T;
  const float one = 1;
  const double wide_one = 1;
  const cuComplex complex_one{1, 0};
  void *a = as(gpu.first), *b = as(gpu.second), *c = as(gpu.second + 4096);
  gpu.multiply(1, 16, 32);
  CHECK(cublasDgemm_64(gpu.blas, n, t, 2, 16, 32, &wide_one, as<double>(gpu.first), 2, as<double>(gpu.second),
                       16, &wide_one, as<double>(gpu.second), 2));
  CHECK(cublasGemmEx(gpu.blas, n, n, 3, 16, 32, &one, a, CUDA_R_16BF, 3, b, CUDA_R_16BF, 32, &one, c,
                     CUDA_R_32F, 3, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  CHECK(cublasGemmStridedBatchedEx(gpu.blas, n, n, 4, 16, 32, &one, a, CUDA_R_32F, 4, 512, b, CUDA_R_32F, 32,
                                   512, &one, c, CUDA_R_32F, 4, 512, 7, CUBLAS_COMPUTE_32F_FAST_TF32,
                                   CUBLAS_GEMM_DEFAULT));
  CHECK(cublasSgemmBatched(gpu.blas, n, n, 5, 16, 32, &one, as<float*>(gpu.first), 5, as<float*>(gpu.first),
                           32, &one, as<float*>(gpu.second), 5, 9));
  const cublasOperation_t operations[] = {n, n};
  const int ms[] = {6, 7}, ns[] = {16, 16}, ks[] = {32, 32}, sizes[] = {2, 3};
  const float ones[] = {1, 1};
  CHECK(cublasGemmGroupedBatchedEx(gpu.blas, operations, operations, ms, ns, ks, ones, as<void*>(gpu.first),
                                   CUDA_R_32F, ms, as<void*>(gpu.first), CUDA_R_32F, ks, ones,
                                   as<void*>(gpu.second), CUDA_R_32F, ms, 2, sizes, CUBLAS_COMPUTE_32F));
  CHECK(cublasCgemm(gpu.blas, n, n, 4, 16, 32, &complex_one, as<cuComplex>(gpu.first), 4,
                    as<cuComplex>(gpu.first), 32, &complex_one, as<cuComplex>(gpu.second), 4));
  CHECK(cublasSetMathMode(gpu.blas,
                          static_cast<cublasMath_t>(CUBLAS_TF32_TENSOR_OP_MATH |
                                                    CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)));
  gpu.multiply(9, 16, 32);

  cublasLtHandle_t lt = nullptr;
  cublasLtMatmulDesc_t operation = nullptr;
  CHECK(cublasLtCreate(&lt));
  CHECK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto lt_multiply = [&](cublasLtMatrixLayout_t a_layout, int m) {
    cublasLtMatrixLayout_t d = layout(CUDA_R_16F, m, 16, 5);
    CHECK(cublasLtMatmul(lt, operation, &one, a, a_layout, b, layout(CUDA_R_16F, 32, 16, 5), &one, c, d, c, d,
                         nullptr, nullptr, 0, nullptr));
  };
  lt_multiply(layout(CUDA_R_16F, 10, 32, 5), 10);
  CHECK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &t, sizeof t));
  lt_multiply(layout(CUDA_R_16F, 32, 11, 5), 11);

  const int too_short = 1;
  std::printf("bad call gave %d\n", cublasSgemm(gpu.blas, n, n, 12, 16, 32, &one, as(gpu.first), too_short,
                                                as(gpu.first), 32, &one, as(gpu.second), 12));
  CHECK(cuCtxSynchronize());
}

SCENARIO(memory) {
  constexpr size_t kPage = 2 << 20;
  const Gpu gpu;
  CUdeviceptr address = 0;
  std::printf("huge request gave %d\n", cuMemAlloc(&address, size_t{1} << 40));
  CHECK(cuMemAllocAsync(&address, 3000, nullptr));
  CHECK(cuMemFreeAsync(address, nullptr));

  CHECK(cuMemAddressReserve(&address, 3 * kPage, 0, 0, 0));
  const CUmemAllocationProp place{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  for (const size_t pages : {1, 2}) {
    CUmemGenericAllocationHandle handle = 0;
    CHECK(cuMemCreate(&handle, pages * kPage, &place, 0));
    CHECK(cuMemMap(address + (pages - 1) * kPage, pages * kPage, 0, handle, 0));
    CHECK(cuMemRelease(handle));
  }
  CHECK(cuMemFree(gpu.first));
  CHECK(cuMemUnmap(address, 3 * kPage));

  char host[100] = {};
  CHECK(cuMemcpyHtoD(gpu.second, host, sizeof host));
  CHECK(cuMemcpy(reinterpret_cast<CUdeviceptr>(host), gpu.second, 50));
  CHECK(cuMemsetD32Async(gpu.second, 0, 10, nullptr));
  CHECK(cuCtxSynchronize());
}

// Each way to launch, told apart by its number of blocks.
SCENARIO(launch_forms) {
  const Gpu gpu;
  gpu.launch(nullptr, 1);
  CUdeviceptr packed[] = {gpu.second + 256, 7, gpu.first};
  size_t size = sizeof packed;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                   CU_LAUNCH_PARAM_END};
  CHECK(cuLaunchKernel(gpu.kernel, 2, 1, 1, 32, 1, 1, 0, nullptr, nullptr, extra));

  // The last argument ends where the memory does.
  const auto page = static_cast<size_t>(getpagesize());
  auto* pages =
      static_cast<char*>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(pages + page, page, PROT_NONE);
  auto* last = reinterpret_cast<CUdeviceptr*>(pages + page) - 1;
  *last = gpu.first;
  void* arguments[] = {&packed[0], &packed[1], last};
  const CUlaunchConfig config{3, 1, 1, 32, 1, 1, 0, Gpu::new_stream()};
  CHECK(cuLaunchKernelEx(&config, gpu.kernel, arguments, nullptr));
  CHECK(cuLaunchCooperativeKernel(gpu.kernel, 2, 2, 1, 32, 1, 1, 0, CU_STREAM_PER_THREAD, arguments));
  CHECK(cuCtxSynchronize());
}

SCENARIO(graph) {
  const Gpu gpu;
  CUstream origin = Gpu::new_stream(), joined = Gpu::new_stream(), outside = Gpu::new_stream();
  const auto order = [](CUstream before, CUstream after) {
    CUevent event = nullptr;
    CHECK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CHECK(cuEventRecord(event, before));
    CHECK(cuStreamWaitEvent(after, event, 0));
  };
  CHECK(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_RELAXED));
  gpu.launch(origin, 1);
  order(origin, joined);
  gpu.launch(joined, 2);
  gpu.launch(outside, 3);
  order(joined, origin);
  CUgraph captured = nullptr;
  CHECK(cuStreamEndCapture(origin, &captured));
  gpu.launch(joined, 4);
  CUgraphExec executable = nullptr;
  CHECK(cuGraphInstantiate(&executable, captured, 0));
  CHECK(cuGraphDestroy(captured));
  for (int replay = 0; replay < 2; ++replay) CHECK(cuGraphLaunch(executable, origin));
  CHECK(cuCtxSynchronize());
}

// Four ranks, split twice by parity and once without the last. With 1, no communicator blocks.
SCENARIO(collectives) {
  fork_ranks(4, [number](int rank, const ncclUniqueId& id) {
    const Gpu gpu(rank);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = number == 0 ? 1 : 0;
    ncclComm_t world = nullptr, parts[3] = {};
    const auto complete = [](ncclResult_t result, const ncclComm_t& communicator) {
      while (result == ncclInProgress) CHECK(ncclCommGetAsyncError(communicator, &result));
      CHECK(result);
    };
    complete(ncclCommInitRankConfig(&world, 4, id, rank, &config), world);
    const int colors[] = {rank % 2, rank % 2, rank < 3 ? 0 : NCCL_SPLIT_NOCOLOR};
    for (size_t i = 0; i < 3; ++i) {
      complete(ncclCommSplit(world, colors[i], -rank, &parts[i], &config), world);
      if (parts[i] == nullptr) continue;
      complete(ncclAllReduce(as(gpu.first), as(gpu.first), 100 + i, ncclBfloat16, ncclSum, parts[i], nullptr),
               parts[i]);
    }
    complete(ncclBcast(as(gpu.first), 7, ncclInt64, 2, world, nullptr), world);
    CHECK(ncclGroupStart());
    CHECK(ncclGroupStart());
    CHECK(ncclSend(as(gpu.first), 8, ncclFloat32, (rank + 1) % 4, world, nullptr));
    CHECK(ncclGroupEnd());
    CHECK(ncclRecv(as(gpu.second), 8, ncclFloat32, (rank + 3) % 4, world, nullptr));
    complete(ncclGroupEnd(), world);
    CHECK(cuCtxSynchronize());
  });
}

SCENARIO(steps) {
  const Gpu gpu;
  for (int i = 0; i < number; ++i) {
    step(gpu);
    CHECK(cuCtxSynchronize());
  }
}

SCENARIO(steps_on_forked_ranks) {
  fork_ranks(3, [number](int rank, const ncclUniqueId& id) {
    const Gpu gpu(rank);
    ncclComm_t world = nullptr;
    CHECK(ncclCommInitRank(&world, 3, id, rank));
    for (int i = 0; i < number; ++i) {
      step(gpu);
      all_reduce(gpu, 1024, world);
      CHECK(cuCtxSynchronize());
    }
  });
}

// The ranks run against the order of the devices.
SCENARIO(steps_on_two_devices) {
  const Gpu gpus[] = {Gpu(5), Gpu(2)};
  const int devices[] = {5, 2};
  ncclComm_t world[2] = {};
  CHECK(ncclCommInitAll(world, 2, devices));
  for (int i = 0; i < number; ++i) {
    for (const Gpu& gpu : gpus) step(gpu);
    CHECK(ncclGroupStart());
    for (int rank = 0; rank < 2; ++rank) all_reduce(gpus[rank], 1024, world[rank]);
    CHECK(ncclGroupEnd());
    for (const Gpu& gpu : gpus) {
      gpu.use();
      CHECK(cuCtxSynchronize());
    }
  }
}
