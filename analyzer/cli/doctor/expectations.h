#pragma once

#include <vector>

#include "analyzer/cli/doctor/linkage.h"
#include "analyzer/cli/doctor/verdict.h"

namespace fastmon {

// Which figures the report will have for a program that is linked so.
std::vector<DoctorVerdict> expected_figures(const Linkage& linkage);

}  // namespace fastmon
