// From what the simulated ranks did to the estimate.
#pragma once

#include "estimate/command/estimate.h"
#include "estimate/command/simulation.h"

namespace fastmon {

Estimate make_estimate(SimulatedJob job, const Allowance& allowance);

}  // namespace fastmon
