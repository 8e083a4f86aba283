// A CUDA program for AddressSanitizer. With an argument, it reads past the end of an allocation.
#include <cublas_v2.h>
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef OWN_OPTIONS
__attribute__((visibility("default"))) const char* __asan_default_options(void) { return "exitcode=42"; }
#endif

int main(int count, char** words) {
  CUcontext context = NULL;
  CUdeviceptr memory = 0;
  cublasHandle_t blas = NULL;
  const float one = 1;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
      cuMemAlloc(&memory, 4096) || cublasCreate(&blas))
    return 99;
  float* matrix = (float*)memory;
  if (cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, 8, 8, 8, &one, matrix, 8, matrix, 8, &one, matrix + 64, 8))
    return 98;
  cublasDestroy(blas);
  char* bytes = calloc(4, 1);
  printf("%d\n", bytes[words[1] != NULL ? 2 + count : 0]);
  fflush(stdout);
  free(bytes);
  return 0;
}
