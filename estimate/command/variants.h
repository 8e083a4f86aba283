// Runs a job again with other values, where its script has read some that no kernel computed.
#pragma once

#include "estimate/command/estimate.h"
#include "estimate/command/simulation.h"

namespace fastmon {

// Throws JobFailure or Interrupted.
Estimate estimate_job(const Simulator& simulator, EstimateOptions options);

}  // namespace fastmon
