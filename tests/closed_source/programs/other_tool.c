// Another preloaded tool, which wraps dlsym to answer for one name of its own, and looks up malloc from
// within malloc, before any constructor has run.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#pragma GCC visibility push(default)

void* malloc(size_t bytes) {
  static void* (*next)(size_t);
  // The first dlsym in the process, which is the shim's where that comes first.
  void* (*volatile first_dlsym)(void*, const char*) = dlsym;
  if (next == NULL) next = (void* (*)(size_t))first_dlsym(RTLD_NEXT, "malloc");
  return next(bytes);
}

void* dlsym(void* handle, const char* name) {
  void* (*libc)(void*, const char*) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  return strcmp(name, "known_to_other_tool") == 0 ? (void*)malloc : libc(handle, name);
}
