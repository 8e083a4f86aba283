// `fastmon estimate` and `fastmon nullgpu`. Both throw std::invalid_argument for a bad option.
#pragma once

#include "analyzer/cli/report_command.h"
#include "estimate/command/options.h"

namespace fastmon {

// The options as they were typed.
struct EstimateRequest {
  EstimateOptions options;
  std::string search;
  std::optional<double> allowance_gib;
  bool json = false;
};

// Also throws where the job fails. A signal ends this process, once the job's are gone.
ExitCode print_estimate(const EstimateRequest& request, std::FILE* out);

// Takes the card, the command and the guard's options. Ends as the command does.
int run_on_null_gpu(const EstimateOptions& options);

}  // namespace fastmon
