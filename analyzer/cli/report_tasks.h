// `fastmon report` as one of several tasks that srun or mpirun started. They exchange no traces.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace fastmon {

struct Report;

// Of the tasks that see the same files, one makes the report and shows it. Throws InputError where that
// report may be of only part of the job. Outside such a launch, it just makes and shows it.
void report_among_tasks(const std::vector<std::string>& paths, const std::function<Report()>& make,
                        const std::function<void(const Report&)>& show);

}  // namespace fastmon
