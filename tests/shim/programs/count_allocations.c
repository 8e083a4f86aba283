// Counts each thread's calls of malloc.
#include <stddef.h>

void* __libc_malloc(size_t bytes);

static __attribute__((tls_model("initial-exec"))) _Thread_local long allocations;

__attribute__((visibility("default"))) void* malloc(size_t bytes) {
  ++allocations;
  return __libc_malloc(bytes);
}

__attribute__((visibility("default"))) long take_allocation_count(void) {
  const long count = allocations;
  allocations = 0;
  return count;
}
