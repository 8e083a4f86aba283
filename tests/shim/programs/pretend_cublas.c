// Answers with its major version, so that a caller can tell which library it reached.
#include "tests/shim/programs/pretend_cublas.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

int cublasDgemm_v2(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const double* alpha,
                   const double* a, int lda, const double* b, int ldb, const double* beta, double* c,
                   int ldc) {
  *c = MAJOR;
  return 0;
}
