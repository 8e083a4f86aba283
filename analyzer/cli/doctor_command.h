#pragma once

#include <string>

#include "analyzer/cli/report_command.h"

namespace fastmon {

// `fastmon doctor [PROGRAM]`. Returns 1 if a fault would keep the shim from recording.
int run_doctor(const std::string& program);

}  // namespace fastmon
