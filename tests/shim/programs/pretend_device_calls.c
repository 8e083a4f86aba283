// Loaded ahead of NVIDIA's own cuBLASLt and cuDNN, it answers the few calls that need a GPU. Their descriptor
// code runs as it is.
#define _GNU_SOURCE
#include <dlfcn.h>

#pragma GCC visibility push(default)

int cublasLtMatmul(void) { return 0; }
int cudnnBackendExecute(void) { return 0; }

int cudnnBackendSetAttribute(void* descriptor, int name, int type, long count, const void* values) {
  enum { kConfigurationsEngine = 300, kPlansConfiguration = 401, kEnginesGraph = 1300 };
  if (name == kConfigurationsEngine || name == kPlansConfiguration || name == kEnginesGraph) return 0;
  int (*real)(void*, int, int, long, const void*) =
      dlvsym(dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD), "cudnnBackendSetAttribute", "libcudnn.so.9");
  return real(descriptor, name, type, count, values);
}
