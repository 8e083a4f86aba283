// From what the simulated ranks did to the estimate.
#pragma once

#include "analyzer/estimate/estimate.h"
#include "analyzer/estimate/simulation.h"

namespace fastmon {

Estimate make_estimate(SimulatedJob job, const Allowance& allowance);

}  // namespace fastmon
