// Asks in each way whether cuBLAS is there, from a constructor, as programs with a fallback on the CPU do.
// Prints what each way reached: a pretend cuBLAS's major version, or 0 for nothing.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#include "tests/shim/programs/pretend_cublas.h"

#pragma weak cublasDgemm_v2

typedef __typeof__(&cublasDgemm_v2) Dgemm;

static const volatile Dgemm table[] = {cublasDgemm_v2};

static int reached(Dgemm function) {
  double major = 0;
  if (function == NULL) return 0;
  return function(NULL, 0, 0, 2, 3, 4, NULL, NULL, 2, NULL, 4, NULL, &major, 2) == 0 ? (int)major : -1;
}

static int looked_up(void* handle) {
  const Dgemm function = (Dgemm)dlsym(handle, "cublasDgemm_v2");
  const int has_error = dlerror() != NULL;
  return has_error == (function == NULL) ? reached(function) : -2;
}

__attribute__((constructor)) static void probe(void) {
  printf("%d %d %d %d %d\n", reached(cublasDgemm_v2), reached(table[0]), looked_up(RTLD_DEFAULT),
         looked_up(RTLD_NEXT), looked_up(dlopen(NULL, RTLD_LAZY)));
}
