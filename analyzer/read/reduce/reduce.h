// `fastmon reduce`: the traces that this node sees, read and written small for `fastmon report -`.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

namespace fastmon {

// Paths are as load_run() takes them. Under srun or mpirun, tasks that see the same files take a share each,
// and to have no traces is no error. Otherwise that throws InputError, after the output has said it too.
void reduce_traces(const std::vector<std::string>& paths, const std::string& step_kernel, std::FILE* out);

}  // namespace fastmon
