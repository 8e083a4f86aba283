// Explains a run that died or hangs.
#pragma once

#include "analyzer/report/report.h"

namespace fastmon {

// Puts the cause first among the report's diagnoses, and fills in each rank's status. It needs the world's
// size, and of each rank its number, process, device and vitals.
void diagnose(Report& report);

}  // namespace fastmon
