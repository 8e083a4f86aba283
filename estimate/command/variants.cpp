#include "estimate/command/variants.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "estimate/command/figures.h"
#include "estimate/command/rank_run.h"
#include "estimate/command/verdict.h"

namespace fastmon {
namespace {

// How the job went with other values.
struct Change {
  bool failed = false;
  bool more_memory = false, more_work = false, less = false;
};

int64_t peak_of(const RankResult& result) {
  return result.tensors.memory.peak_allocated_bytes.value.value_or(0);
}

int64_t flops_of(const Step& step) { return step.flops.gemm + step.flops.conv + step.flops.attention; }

size_t whole_steps(const RankResult& result) {
  const size_t found = std::min(result.steps.size(), result.tensors.steps.size());
  return found - std::min<size_t>(found, 1);
}

// Two runs are stopped at different moments, so only the steps that both made are compared.
void compare(const ObservedRank& first, const ObservedRank& other, Change& change) {
  constexpr int64_t kFewScalarsBytes = 64 << 10;
  const auto add_work = [&](const Step& before, const Step& after) {
    change.more_work |= flops_of(after) > flops_of(before);
    change.less |= flops_of(after) < flops_of(before);
  };
  const RankResult &a = first.result, &b = other.result;
  const size_t steps = std::min(whole_steps(a), whole_steps(b));
  const bool saw_all = first.end.cause == EndCause::kFinished;
  change.failed |= other.end.cause == EndCause::kCutShort && steps < std::min<size_t>(whole_steps(a), 2);
  int64_t peak = saw_all || steps == 0 ? peak_of(b) : 0;
  for (size_t i = 0; i < steps; ++i) {
    const int64_t bytes = b.tensors.steps[i].peak_allocated_bytes;
    peak = std::max(peak, bytes);
    change.less |= bytes < a.tensors.steps[i].peak_allocated_bytes - kFewScalarsBytes;
    if (a.step_method == b.step_method) add_work(a.steps[i], b.steps[i]);
  }
  if (saw_all && steps == 0) {
    add_work(a.whole, b.whole);
    change.less |= peak < peak_of(a) - kFewScalarsBytes;
  }
  change.more_memory |= peak > peak_of(a) + kFewScalarsBytes;
}

Change run_with_other_values(const Simulator& simulator, const EstimateOptions& options,
                             const SimulatedJob& first) {
  fmt::print(stderr,
             "fastmon: running it again with other values, to see whether its memory depends on them\n");
  Change change;
  try {
    const SimulatedJob other = simulator.run(options);
    for (size_t i = 0; i < std::min(first.ranks.size(), other.ranks.size()); ++i)
      compare(first.ranks[i], other.ranks[i], change);
  } catch (const JobFailure&) {
    change.failed = true;
  }
  return change;
}

// Some scripts need a mask to select a certain number, as of a picture's tokens. Their data then decide it.
SimulatedJob first_run(const Simulator& simulator, EstimateOptions& options) {
  try {
    return simulator.run(options);
  } catch (const JobFailure& failure) {
    if (!failure.overrode_masks) throw;
  }
  fmt::print(stderr, "fastmon: the job failed with masks that select all; running it again with its own\n");
  options.variant = "masks";
  SimulatedJob job = simulator.run(options);
  job.caveats.push_back(
      {"true_masks",
       "The script fails if its masks select all, so they select what they do in the batches "
       "seen."});
  return job;
}

void try_choices(const Change& change, ValueUse& use) {
  const bool counted = !use.counts.empty();
  if (change.more_memory || (change.more_work && counted)) {
    Places places = use.flags;
    places.insert(use.counts.begin(), use.counts.end());
    places.insert(use.worst_cases.begin(), use.worst_cases.end());
    use.doubt = fmt::format("it needs more with other values at {}, which only a GPU can compute",
                            format_places(places));
  } else if (counted && (change.failed || change.less)) {
    use.worst_cases.insert(use.counts.begin(), use.counts.end());
  }
}

void try_numbers(const Change& change, ValueUse& use) {
  if (!change.failed && !change.more_memory && !change.more_work) return;
  use.doubt = fmt::format("its work depends on a number that only a GPU can compute, read at {}",
                          format_places(use.numbers));
}

}  // namespace

Estimate estimate_job(const Simulator& simulator, EstimateOptions options) {
  const auto start = std::chrono::steady_clock::now();
  const SimulatedJob job = first_run(simulator, options);
  Estimate estimate = make_estimate(job, options.allowance);

  // With other values it may skip every update, and never settle.
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  options.timeout_s = std::min(options.timeout_s, 2 * taken.count() + 20);
  const auto vary = [&](const std::string& words) {
    EstimateOptions other = options;
    other.variant += " " + words;
    return run_with_other_values(simulator, other, job);
  };
  ValueUse& use = estimate.values;
  const auto would_fit = [&] { return fit_of(estimate) == Fit::kFits; };
  if (would_fit() && !use.numbers.empty()) try_numbers(vary("numbers"), use);
  // A script may swallow the error that a mask's worst case causes, so true masks are tried as well.
  const bool may_need_more = would_fit() && (!use.flags.empty() || !use.counts.empty() || use.overrode_masks);
  const bool may_need_less =
      fit_of(estimate) == Fit::kTooLarge && !use.counts.empty() && use.worst_cases.empty();
  if (may_need_more || may_need_less) try_choices(vary("choices masks"), use);
  decide_fit(estimate);
  return estimate;
}

}  // namespace fastmon
