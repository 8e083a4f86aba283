#include "tests/benchmarks/cost/pretend_c10.h"

void c10::reportMemoryUsageToProfiler(void*, int64_t, size_t, size_t, Device) {}
