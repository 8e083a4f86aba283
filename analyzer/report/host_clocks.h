// How far the hosts' clocks lie apart. The report never compares two clocks; a timeline has to.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "analyzer/report/report.h"

namespace fastmon {

// What to add to each host's times to put them on the first rank's clock. A host has no entry if no
// collective with a known communicator ties it to that rank, and 0 if the collectives show no difference.
std::map<std::string, int64_t> host_clock_shifts(const Report& report);

}  // namespace fastmon
