// Uses hidden static copies of the runtime, cuBLAS and NCCL. Exits with the first status that is not success.
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

int main() {
  void* memory = nullptr;
  if (const int status = cudaMalloc(&memory, 1 << 20)) return status;
  auto* matrix = static_cast<float*>(memory);
  const float one = 1;
  cublasHandle_t blas = nullptr;
  ncclComm_t comm = nullptr;
  int status = cublasCreate(&blas);
  if (status == 0) {
    status = cublasSgemm(blas, CUBLAS_OP_T, CUBLAS_OP_N, 16, 32, 64, &one, matrix, 64, matrix, 64, &one,
                         matrix, 16);
  }
  if (status == 0) status = ncclCommInitAll(&comm, 1, nullptr);
  if (status == 0) status = ncclAllReduce(matrix, matrix + 8, 8, ncclFloat, ncclSum, comm, nullptr);
  return status != 0 ? status : cudaDeviceSynchronize();
}
