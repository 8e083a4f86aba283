#include <stddef.h>

#include "tests/shim/programs/pretend_cublas.h"

__attribute__((visibility("default"))) int major_reached(void) {
  double major = 0;
  cublasDgemm_v2(NULL, 0, 0, 2, 3, 4, NULL, NULL, 2, NULL, 4, NULL, &major, 2);
  return (int)major;
}
