// `fastmon report` as one of the tasks that srun or mpirun started.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "analyzer/read/load_run.h"

namespace fastmon {

// Loads the run together with the job's other tasks, if there are any. Only one of them calls `use`.
void load_among_tasks(const std::vector<std::string>& paths, const std::string& step_kernel,
                      const std::function<void(PackedRun)>& use);

}  // namespace fastmon
