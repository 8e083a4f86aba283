// `fastmon top`.
#pragma once

#include "analyzer/cli/report_command.h"

namespace fastmon {

struct TopRequest {
  std::vector<std::string> paths;
  ReportFlags flags;
  double interval_s = 1;
  bool once = false;  // As it is where stdout is no terminal.
};

ExitCode show_top(const TopRequest& request);

}  // namespace fastmon
