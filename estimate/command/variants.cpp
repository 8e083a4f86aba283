#include "estimate/command/variants.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <utility>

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

Change change_between(const SimulatedJob& first, const std::optional<SimulatedJob>& other) {
  Change change{.failed = !other};
  for (size_t i = 0; other && i < std::min(first.ranks.size(), other->ranks.size()); ++i)
    compare(first.ranks[i], other->ranks[i], change);
  return change;
}

bool same_work(const ObservedRank& a, const ObservedRank& b) {
  int64_t last_mark = 0;
  for (const auto& [mark, bytes] : a.model.output_bytes) {
    const auto other = b.model.output_bytes.find(mark);
    if (other == b.model.output_bytes.end()) continue;
    if (other->second != bytes) return false;
    last_mark = mark;
  }
  // A loop that neither chooses nor updates passes no marks, so its FLOPs are compared.
  const size_t steps = std::min(whole_steps(a.result), whole_steps(b.result));
  return steps < 2 || std::cmp_greater_equal(last_mark, steps) ||
         a.result.step_method != b.result.step_method ||
         flops_of(a.result.steps[steps - 1]) == flops_of(b.result.steps[steps - 1]);
}

bool same_work(const SimulatedJob& a, const SimulatedJob& b) {
  return std::ranges::equal(a.ranks, b.ranks, [](const auto& x, const auto& y) { return same_work(x, y); });
}

// Takes the words of estimate/fastmon_estimate/variant.py. Gives nothing if the job fails.
using RunVariant = std::function<std::optional<SimulatedJob>(const std::string& words)>;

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

void allow_for_skew(const Estimate& uneven, Estimate& estimate) {
  for (size_t i = 0; i < std::min(estimate.ranks.size(), uneven.ranks.size()); ++i) {
    RankEstimate& rank = estimate.ranks[i];
    rank.skew_bytes = std::max(rank.skew_bytes, uneven.ranks[i].taken_bytes - rank.taken_bytes);
    if (rank.needed_bytes() > estimate.ranks[estimate.worst].needed_bytes()) estimate.worst = i;
    ValueUse& use = estimate.values;
    if (rank.skew_bytes > 0) use.worst_cases.insert(use.spreads.begin(), use.spreads.end());
  }
}

// The FLOPs of the largest matmul that `job` has and `other` lacks.
double largest_own_matmul(const SimulatedJob& job, const SimulatedJob& other) {
  const auto size_of = [](const ShapeTotal& shape) { return shape.flops / static_cast<double>(shape.calls); };
  const std::vector<ShapeTotal>& others = other.ranks.front().result.shapes;
  double largest = 0;
  for (const ShapeTotal& shape : job.ranks.front().result.shapes) {
    if (std::ranges::count(others, size_of(shape), size_of) == 0) largest = std::max(largest, size_of(shape));
  }
  return largest;
}

// Skew gives some experts more. If every shape that it changes gets smaller, the shapes follow a share such
// as the median, which is largest at neither extreme.
bool only_shrinks(const SimulatedJob& even, const SimulatedJob& skewed) {
  return largest_own_matmul(skewed, even) < largest_own_matmul(even, skewed);
}

// If a script treats all candidates of a choice alike, it does not matter which are favoured, and its worst
// case is the even spread or the most skewed one. Otherwise only a run for each candidate would find it.
// They are alike if skew leaves the work the same. Where it does not, as with padding or a capacity, they are
// alike if the work stays the same when unequal shares change hands.
void try_spreads(const RunVariant& run, const SimulatedJob& even, const Allowance& allowance,
                 Estimate& estimate) {
  ValueUse& use = estimate.values;
  std::vector<SimulatedJob> uneven;
  for (const char* words : {"skewed", "ramp", "ramp rotated"}) {
    std::optional<SimulatedJob> job = run(words);
    if (change_between(even, job).failed) {
      use.doubt =
          fmt::format("it fails with uneven shares of the choice used at {}", format_places(use.spreads));
      return;
    }
    uneven.push_back(std::move(*job));
    if (same_work(even, uneven.front())) break;
  }
  if (uneven.size() > 1 && !same_work(uneven[1], uneven[2])) {
    use.doubt = fmt::format("its work depends on which candidates win the choice used at {}",
                            format_places(use.spreads));
    return;
  }
  if (uneven.size() > 1 && only_shrinks(even, uneven.front())) {
    use.doubt =
        fmt::format("its shapes follow a lesser share of the choice used at {}", format_places(use.spreads));
    return;
  }
  for (SimulatedJob& job : uneven) allow_for_skew(make_estimate(std::move(job), allowance), estimate);
}

}  // namespace

Estimate estimate_job(const Simulator& simulator, EstimateOptions options) {
  const auto start = std::chrono::steady_clock::now();
  const SimulatedJob job = first_run(simulator, options);
  Estimate estimate = make_estimate(job, options.allowance);

  // With other values it may skip every update, and never settle.
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  options.timeout_s = std::min(options.timeout_s, 2 * taken.count() + 20);
  const RunVariant run = [&](const std::string& words) -> std::optional<SimulatedJob> {
    fmt::print(stderr,
               "fastmon: running it again with other values, to see whether its memory depends on them\n");
    EstimateOptions other = options;
    other.variant += " " + words;
    try {
      return simulator.run(other);
    } catch (const JobFailure&) {
      return std::nullopt;
    }
  };
  const auto vary = [&](const std::string& words) { return change_between(job, run(words)); };
  ValueUse& use = estimate.values;
  const auto would_fit = [&] { return fit_of(estimate) == Fit::kFits; };
  if (would_fit() && !use.numbers.empty()) try_numbers(vary("numbers"), use);
  if (would_fit() && !use.spreads.empty()) try_spreads(run, job, options.allowance, estimate);
  // A script may swallow the error that a mask's worst case causes, so true masks are tried as well.
  const bool may_need_more = would_fit() && (!use.flags.empty() || !use.counts.empty() || use.overrode_masks);
  const bool may_need_less =
      fit_of(estimate) == Fit::kTooLarge && !use.counts.empty() && use.worst_cases.empty();
  if (may_need_more || may_need_less) try_choices(vary("choices masks"), use);
  decide_fit(estimate);
  return estimate;
}

}  // namespace fastmon
