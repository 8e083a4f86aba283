// Whether the job fits, and what speaks against trusting that.
#pragma once

#include "estimate/command/estimate.h"

namespace fastmon {

Fit fit_of(const Estimate& estimate);

// Sets the fit, the verdict and its caveats from the ranks' figures.
void decide_fit(Estimate& estimate);

}  // namespace fastmon
