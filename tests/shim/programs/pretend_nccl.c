// A call that NCCL gained after the release that the null GPU follows.
#include <stdio.h>

__attribute__((visibility("default"))) int ncclReduceConfig(long send, long receive, long count, int type,
                                                            int op, int root, long comm, long stream,
                                                            long config) {
  printf("%ld %ld %ld %d %d %d %ld %ld %ld\n", send, receive, count, type, op, root, comm, stream, config);
  return 0;
}
