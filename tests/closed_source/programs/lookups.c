// Uses dlsym in the ways that an interposer can break, and prints what it got.
// Usage: lookups SCENARIO LIBRARY...
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef int (*Dgemm)(void*, int, int, int, int, int, const double*, const double*, int, const double*, int,
                     const double*, double*, int);

static void* open_private(const char* path) { return dlopen(path, RTLD_NOW | RTLD_LOCAL); }

static const char* file_of(void* address) {
  Dl_info object;
  return address != NULL && dladdr(address, &object) != 0 ? strrchr(object.dli_fname, '/') + 1 : "nothing";
}

static void print_error(void) {
  const char* error = dlerror();
  printf("%s\n", error != NULL ? error : "no error");
}

// Each pretend cuBLAS answers with its major version. All are called from one place, after all are loaded.
static void call_each(int count, char** paths) {
  Dgemm functions[8];
  for (int i = 0; i < count; ++i) {
    void* library = dlopen(paths[i], RTLD_NOW | (i == 1 ? RTLD_GLOBAL : RTLD_LOCAL));
    functions[i] = (Dgemm)dlsym(library, "cublasDgemm_v2");
  }
  for (int i = 0; i < 2 * count; ++i) {
    double answer = 0;
    functions[i % count](NULL, 0, 0, 2 + i, 3, 4, NULL, NULL, 1, NULL, 1, NULL, &answer, 1);
    printf("%g\n", answer);
  }
}

static void check_errors(void* library) {
  const char* names[] = {"cublasDgemm_v2", "cublasSgemm_v2", "cublasDgemm", "cublasDgemm_v2_", ""};
  for (size_t i = 0; i < sizeof names / sizeof *names; ++i) {
    open_private("/no/such/library.so");  // Its error must not outlive a lookup.
    printf("%d ", dlsym(library, names[i]) != NULL);
    print_error();
    print_error();
  }
}

int main(int count, char** words) {
  const char* scenario = words[1];
  if (strcmp(scenario, "copies") == 0) call_each(count - 2, words + 2);
  if (strcmp(scenario, "errors") == 0) check_errors(open_private(words[2]));
  if (strcmp(scenario, "scopes") == 0) {
    void* (*look_up)(void*, const char*) = dlsym(open_private(words[2]), "look_up_from_library");
    printf("%s\n", file_of(look_up(RTLD_DEFAULT, "only_in_library")));
    printf("%s\n", file_of(look_up(RTLD_NEXT, "only_in_library")));
    printf("%s\n", file_of(look_up(RTLD_NEXT, "cublasDgemm_v2")));
    printf("%s\n", file_of(dlsym(RTLD_DEFAULT, "only_in_library")));
  }
  for (int i = 3; strcmp(scenario, "owners") == 0 && i < count; ++i)
    printf("%s\n", file_of(dlsym(open_private(words[2]), words[i])));
  return 0;
}
