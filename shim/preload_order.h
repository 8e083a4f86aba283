// What is lost where the job's LD_PRELOAD no longer has the shim in front of NVIDIA's libraries.
#pragma once

namespace fastmon::shim {

// For a process into which only the CUDA driver loaded the shim. It records nothing: its wrappers are not
// called, so it would see no GEMM or collective, and could not give way to a profiler of the job's.
void say_not_preloaded();

// Reports each wrapped library that is preloaded ahead of the shim. False if CUPTI is one, which the shim
// then cannot share with the job.
bool check_preload_order();

}  // namespace fastmon::shim
