#pragma once

__attribute__((visibility("default"))) int cublasDgemm_v2(void* handle, int transpose_a, int transpose_b,
                                                          int m, int n, int k, const double* alpha,
                                                          const double* a, int lda, const double* b, int ldb,
                                                          const double* beta, double* c, int ldc);
