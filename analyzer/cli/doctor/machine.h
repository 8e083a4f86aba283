// Checks that this machine and environment would let the shim record a job.
#pragma once

#include <string>
#include <vector>

#include "analyzer/cli/doctor/verdict.h"

namespace fastmon {

// `libraries` are those that the job would load, which decide where CUPTI is looked for. Starts the driver,
// and creates no context.
std::vector<DoctorVerdict> check_machine(const std::vector<std::string>& libraries);

}  // namespace fastmon
