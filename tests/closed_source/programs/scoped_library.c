// Makes lookups whose answers depend on who asks. It links a pretend cuBLAS.
#include <dlfcn.h>

__attribute__((visibility("default"))) int only_in_library;

__attribute__((visibility("default"))) void* look_up_from_library(void* handle, const char* name) {
  void* volatile found = dlsym(handle, name);  // Not a tail call.
  return found;
}
