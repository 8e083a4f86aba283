// Runs a job again with other values, where its script has read some that no kernel computed.
#pragma once

#include "analyzer/estimate/estimate.h"
#include "analyzer/estimate/simulation.h"

namespace fastmon {

// Throws JobFailure or Interrupted.
Estimate estimate_job(const Simulator& simulator, EstimateOptions options);

}  // namespace fastmon
