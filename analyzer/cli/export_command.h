// `fastmon export`, and the file of `fastmon report --html`.
#pragma once

#include "analyzer/cli/output_file.h"
#include "analyzer/cli/report_command.h"

namespace fastmon {

struct Report;

struct ExportRequest {
  std::vector<std::string> paths;
  ReportFlags flags;
  std::string format;  // "perfetto", "prometheus" or "csv".
  OutputFile output;
  bool follow = false;
  double interval_s = 5;
};

ExitCode export_run(const ExportRequest& request);

void save_html(const Report& report, const OutputFile& output);

}  // namespace fastmon
