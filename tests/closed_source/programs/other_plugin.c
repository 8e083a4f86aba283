// A user's own NCCL profiler plugin, which says that it was started.
#include <stdio.h>

static int init(void) { return puts("the user's plugin runs") < 0; }
static int succeed(void) { return 0; }

__attribute__((visibility("default"))) struct {
  const char* name;
  int (*functions[5])(void);
} ncclProfiler_v5 = {"other", {init, succeed, succeed, succeed, succeed}};
