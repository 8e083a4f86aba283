#include "analyzer/estimate/verdict.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "analyzer/merge/figures/units.h"

namespace fastmon {
namespace {

// Growth that takes longer than this to fill the card is only mentioned.
constexpr int64_t kStepsOfALongJob = 1'000'000;

// What is missing or spare never reads as nothing.
std::string gibibytes(int64_t bytes) {
  const double gib = static_cast<double>(bytes) / (1 << 30);
  return bytes == 0 || gib >= 0.05 ? fmt::format("{:.1f}", gib) : fmt::format("{:.3f}", std::max(gib, 0.001));
}

int64_t steps_until_full(const RankEstimate& rank) {
  return rank.steps + std::max<int64_t>(rank.spare_bytes() + rank.cached_bytes, 0) / rank.end.growth_bytes;
}

// Why the peak that was seen may be far from the job's. Empty if it is not.
std::string doubt_of(const RankEstimate& rank) {
  if (rank.end.cause == EndCause::kCutShort) return rank.end.reason;
  if (rank.end.cause != EndCause::kGrowing || steps_until_full(rank) > kStepsOfALongJob) return "";
  return fmt::format("memory was still growing by {} a step, which fills the card by step {}",
                     format_bytes(rank.end.growth_bytes), format_grouped(steps_until_full(rank)));
}

std::optional<Warning> caveat_of(const RankEstimate& rank) {
  const std::string steps = format_plural(rank.steps, "step");
  switch (rank.end.cause) {
    case EndCause::kVarying:
      return Warning{"varying_steps", fmt::format("The steps differ, and the peak is the highest of {}. A "
                                                  "larger batch later on needs more; --steps runs longer.",
                                                  steps)};
    case EndCause::kNoUpdates:
      return Warning{"no_training", fmt::format("No weights were updated in {}, so the figures are of these "
                                                "passes alone; --steps runs longer.",
                                                steps)};
    case EndCause::kGrowing:
      return Warning{"not_settled",
                     fmt::format("The peak had not settled after {}: memory grows by {} a step.", steps,
                                 format_bytes(rank.end.growth_bytes))};
    case EndCause::kScratchFull:
      return Warning{"scratch_full",
                     fmt::format("The figures are of the {} so far: {}.", steps, rank.end.reason)};
    case EndCause::kCutShort:
      return Warning{"not_settled",
                     fmt::format("The peak had not settled after {}: {}.", steps, rank.end.reason)};
    default:
      return std::nullopt;
  }
}

std::optional<Warning> reads_of(const Estimate& estimate) {
  const auto most = std::ranges::max_element(estimate.ranks, {}, &RankEstimate::device_reads);
  if (most->device_reads == 0) return std::nullopt;
  const double per_step = most->device_reads_per_step.value_or(0);
  const std::string rate = !most->device_reads_per_step ? ""
                           : per_step == 0              ? " (none in the settled steps)"
                           : per_step < 0.75            ? " (in some of the steps)"
                                                        : fmt::format(" ({} a step)", std::llround(per_step));
  return Warning{
      "device_reads",
      fmt::format("The script read {} back from the device{}. Kernels do not run, so such values are "
                  "not real, and code that branches on them may take another path on a GPU.",
                  format_plural(most->device_reads, "value"), rate)};
}

std::optional<Warning> buckets_of(const RankEstimate& rank) {
  if (rank.spare_bytes() < 0 || rank.bucket_bytes <= rank.spare_bytes()) return std::nullopt;
  return Warning{"ddp_buckets",
                 fmt::format("By chance, DDP may keep its first buckets into its second step. That takes up "
                             "to {} more, which is more than is spare.",
                             format_bytes(rank.bucket_bytes))};
}

}  // namespace

void decide_fit(Estimate& estimate) {
  if (const std::optional<Warning> reads = reads_of(estimate)) estimate.caveats.push_back(*reads);
  std::string doubt;
  for (const RankEstimate& rank : estimate.ranks) {
    if (doubt.empty()) doubt = doubt_of(rank);
    const std::optional<Warning> caveat = caveat_of(rank);
    if (caveat && std::ranges::count(estimate.caveats, caveat->code, &Warning::code) == 0)
      estimate.caveats.push_back(*caveat);
  }

  const RankEstimate& worst = estimate.ranks[estimate.worst];
  if (const std::optional<Warning> buckets = buckets_of(worst)) estimate.caveats.push_back(*buckets);
  if (worst.spare_bytes() < 0) {
    estimate.fit = Fit::kTooLarge;
    estimate.verdict = fmt::format("needs {} GiB, {} too many", gibibytes(worst.needed_bytes()),
                                   gibibytes(-worst.spare_bytes()));
  } else if (doubt.empty()) {
    estimate.fit = Fit::kFits;
    estimate.verdict = fmt::format("fits, {} GiB to spare", gibibytes(worst.spare_bytes()));
  } else {
    estimate.fit = Fit::kUndecided;
    estimate.verdict = fmt::format("undecided at {} GiB: {}", gibibytes(worst.needed_bytes()), doubt);
  }
}

}  // namespace fastmon
