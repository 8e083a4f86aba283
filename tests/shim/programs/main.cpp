#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#include "tests/shim/programs/scenario.h"

namespace {

std::map<std::string, void (*)(int)>& scenarios() {
  static std::map<std::string, void (*)(int)> all;
  return all;
}

}  // namespace

bool list(const char* name, void (*run)(int)) noexcept { return scenarios().emplace(name, run).second; }

void check(int status, const char* call) {
  if (status == 0) return;
  std::printf("%s gave %d\n", call, status);
  std::exit(99);
}

void wait_for_test() {
  std::puts("waiting");
  std::getchar();
}

Gpu::Gpu(int device) {
  CHECK(cuInit(0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  use();
  CUmodule module = nullptr;
  CHECK(cuModuleLoadData(&module,
                         ".version 8.0\n.entry touch(.param .u64 a, .param .u64 n, .param .u64 b) {}"));
  CHECK(cuModuleGetFunction(&kernel, module, "touch"));
  CHECK(cublasCreate(&blas));
  first = allocate(1 << 26);
  second = allocate(1 << 26);
}

void Gpu::use() const { CHECK(cuCtxSetCurrent(context)); }

CUdeviceptr Gpu::allocate(size_t bytes) {
  CUdeviceptr address = 0;
  CHECK(cuMemAlloc(&address, bytes));
  return address;
}

CUstream Gpu::new_stream() {
  CUstream stream = nullptr;
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

void Gpu::launch(CUstream stream, unsigned blocks) const {
  CUdeviceptr to = second + 256, from = first;
  uint64_t secret = 0x5ec2e75ec2e7;
  void* arguments[] = {&to, &secret, &from};
  CHECK(cuLaunchKernel(kernel, blocks, 1, 1, 32, 1, 1, 0, stream, arguments, nullptr));
}

void Gpu::multiply(int m, int n, int k) const {
  const float one = 1;
  CHECK(cublasSgemm(blas, CUBLAS_OP_T, CUBLAS_OP_N, m, n, k, &one, as(first), k, as(second), k, &one,
                    as(second + (1 << 25)), m));
}

int main(int count, char** words) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (count < 2 || !scenarios().contains(words[1])) return 98;
  scenarios()[words[1]](count > 2 ? std::atoi(words[2]) : 0);
  std::puts("done");
  return 0;
}
