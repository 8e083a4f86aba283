// Under FASTMON_TIMING=sampled, or once CUPTI's times are lost, steps have FLOPs and a length but no GPU
// times. The pace of the job is taken over all of them. Whatever needs kernels' times keeps to
// RankReport::averaged, the timed ones.
#pragma once

#include <optional>
#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

// Whether the shim said that CUPTI's times had stopped coming.
bool lost_times(const RankFacts& rank);

// The steps that step time, MFU and tokens are averaged over. Usually they are `averaged`.
std::vector<size_t> paced_steps(const RankReport& rank);

// Sets the rank's step time and throughput anew, if steps without GPU times count too.
void pace_by_all_steps(RankReport& rank, const std::vector<Step>& steps, bool full_attention);

// Says which figures come from the timed steps alone, and whether those are typical.
std::optional<Warning> sampled_timing_warning(const Report& report);

}  // namespace fastmon
