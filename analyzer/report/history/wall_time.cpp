#include "analyzer/report/history/wall_time.h"

#include <algorithm>
#include <limits>

#include "analyzer/report/performance.h"
#include "fastmon/thresholds.h"

namespace fastmon {
namespace {

int64_t start_of(const RankFacts& rank) {
  return std::min(rank.whole.start_ns, rank.vitals.heartbeat.started_ns.value_or(rank.whole.start_ns));
}

// On a full disk the trace ends, and the tail file goes on.
bool outran_trace(const RankFacts& rank) {
  const auto long_run_lag_ns =
      static_cast<int64_t>(threshold::kTraceLagShare * static_cast<double>(rank.whole.end_ns));
  return rank.vitals.last.time_ns - rank.whole.end_ns > std::max(threshold::kTraceLagNs, long_run_lag_ns);
}

// Whether the job went on after its trace had ended.
bool ends_early(const RankFacts& rank) {
  const bool stopped = rank.vitals.heartbeat.life == Life::kUnknown;
  return outran_trace(rank) || std::ranges::any_of(rank.notices, [&](const Notice& notice) {
           return notice.code == "shim_failed" ||
                  (stopped && (notice.code == "gave_way" || notice.code == "cut_off"));
         });
}

int64_t end_of(const RankFacts& rank) {
  return outran_trace(rank) ? rank.whole.end_ns : std::max(rank.whole.end_ns, rank.vitals.heartbeat.time_ns);
}

// Ranks advance together, so the job's wall time is taken from one of them, and hosts' clocks need not agree.
const RankReport& longest_lived(const std::vector<RankReport>& ranks) {
  return *std::ranges::max_element(ranks, {}, [](const RankReport& rank) {
    return std::pair(!rank.result.steps.empty(), end_of(rank.result) - start_of(rank.result));
  });
}

// The time for which a step stood still: far longer than its neighbours, and not for the GPU's work.
int64_t stall_in(const std::vector<Step>& steps, size_t index) {
  const Step& step = steps[index];
  if (index == 0 || step.warmup) return 0;
  const Step* after = index + 1 < steps.size() ? &steps[index + 1] : nullptr;
  const Step& before = steps[index - 1];
  const int64_t usual_ns = std::max(before.warmup && after != nullptr ? 0 : duration_of(before),
                                    after != nullptr ? duration_of(*after) : 0);
  const int64_t stall_ns = duration_of(step) - std::max(usual_ns, step.timeline.compute_ns);
  return stall_ns >= threshold::kStallNs && stall_ns / threshold::kStallSteps >= usual_ns ? stall_ns : 0;
}

bool some_rank_waited(const std::vector<RankReport>& ranks, int64_t number, int64_t least_ns) {
  return std::ranges::any_of(ranks, [&](const RankReport& rank) {
    const auto index = static_cast<size_t>(number - rank.result.first_step);
    return index < rank.result.steps.size() &&
           rank.result.steps[index].timeline.exposed_communication_ns >= least_ns;
  });
}

// Whether some rank paused at that step, as when it saves a checkpoint or evaluates while the others wait.
bool some_rank_paused(const std::vector<RankReport>& ranks, int64_t number, int64_t least_ns) {
  return std::ranges::any_of(ranks, [&](const RankReport& rank) {
    const PackedList<Step>& steps = rank.result.steps;
    const auto pause_before = [&](size_t index) {
      return index > 0 && index < steps.size() && steps[index].start_ns - steps[index - 1].end_ns >= least_ns;
    };
    const auto index = static_cast<size_t>(number - rank.result.first_step);
    return !rank.result.pauses.empty() && (pause_before(index) || pause_before(index + 1));
  });
}

// From the start of the first step to the end of the last.
void split_steps(const Report& report, const PackedRank& rank, WallSplit& wall) {
  const std::vector<Step> steps = rank.steps.unpacked();
  for (size_t i = 0; i < steps.size(); ++i) {
    if (i > 0) wall.pauses_s += seconds(std::max<int64_t>(0, steps[i].start_ns - steps[i - 1].end_ns));
    const int64_t stall_ns = stall_in(steps, i);
    wall.steps_s += seconds(duration_of(steps[i]) - stall_ns);
    if (stall_ns == 0) continue;
    const int64_t number = rank.first_step + static_cast<int64_t>(i);
    const bool hung = some_rank_waited(report.ranks, number, stall_ns / 2) &&
                      !some_rank_paused(report.ranks, number, stall_ns / 2);
    (hung ? wall.hangs_s : wall.pauses_s) += seconds(stall_ns);
  }
}

// The time that the mean rank's model FLOPs, over all steps, would take at peak. Its bounds are as far apart
// as those of the steady MFU.
Utilization::Range time_at_peak(const Report& report) {
  const bool declared = total(report.options.flops_per_step) > 0;
  const Performance& steady = report.performance;
  double sum_s = 0;
  for (const RankReport& rank : report.ranks) {
    const int64_t uncounted = rank.result.first_step + (declared ? std::ssize(rank.result.steps) : 0);
    sum_s += static_cast<double>(uncounted) * steady.at_peak.model_s;
    if (declared) continue;
    Work work;
    for (const Step& step : rank.result.steps) work.add(step, report.options.full_attention);
    sum_s += seconds_at_peak(work.model, rank.peaks);
  }
  const double mean_s = sum_s / static_cast<double>(report.ranks.size());
  const std::optional<Utilization::Range>& range = steady.throughput.mfu.range;
  if (!range || steady.at_peak.model_s <= 0) return {mean_s, mean_s};
  const double steady_s = mean_s / steady.at_peak.model_s * steady.span_s;
  return {steady_s * range->low, steady_s * range->high};
}

void add_extent(const Report& report, const RankFacts& reference_rank, Attempt& attempt) {
  attempt.start_unix_ns = std::numeric_limits<int64_t>::max();
  for (const RankReport& rank : report.ranks) {
    const RankFacts& facts = rank.result;
    attempt.number = std::max(attempt.number, facts.process.attempt);
    attempt.steps = std::max(attempt.steps, facts.first_step + std::ssize(rank.result.steps));
    if (facts.process.host != reference_rank.process.host) continue;
    attempt.start_unix_ns = std::min(attempt.start_unix_ns, facts.process.base_ns + start_of(facts));
    attempt.end_unix_ns = std::max(attempt.end_unix_ns, facts.process.base_ns + end_of(facts));
  }
}

void split_attempt(const Report& report, const PackedRank& reference_rank, Attempt& attempt) {
  WallSplit& wall = attempt.wall;
  const int64_t start_ns = attempt.start_unix_ns - reference_rank.process.base_ns;
  const int64_t end_ns = attempt.end_unix_ns - reference_rank.process.base_ns;
  const bool stepped = !reference_rank.steps.empty();
  const int64_t rest_ns =
      std::max<int64_t>(0, end_ns - (stepped ? reference_rank.steps.back().end_ns : start_ns));
  const int64_t hung_ns = attempt.end ? std::clamp<int64_t>(attempt.end->hung_ns.value_or(0), 0, rest_ns) : 0;
  wall.hangs_s = seconds(hung_ns);
  if (!stepped) {
    wall.startup_s = seconds(rest_ns - hung_ns);
    return;
  }
  const double before_s = seconds(std::max<int64_t>(0, reference_rank.steps.front().start_ns - start_ns));
  wall.steps_s =
      std::min(before_s, static_cast<double>(reference_rank.first_step) * report.performance.span_s);
  wall.startup_s = before_s - wall.steps_s;
  wall.pauses_s = attempt.after_steps_s = seconds(rest_ns - hung_ns);
  split_steps(report, reference_rank, wall);
}

bool has_mfu(const Attempt& attempt) { return attempt.steps > 0 && (attempt.mfu.value || attempt.mfu.range); }

// Each attempt counts by its GPUs, which an elastic job may change.
Utilization whole_run_mfu(std::span<const Attempt> attempts, double total_s) {
  const auto latest = std::find_if(attempts.rbegin(), attempts.rend(), has_mfu);
  if (latest == attempts.rend() || total_s <= 0)
    return {{.reason = attempts.back().steps > 0 ? attempts.back().mfu.reason : "no step was found"}};
  Utilization mfu = latest->mfu;
  Utilization::Range used;
  double gpu_s = 0, attempts_s = 0;
  for (const Attempt& attempt : attempts) {
    gpu_s += attempt.world_size * attempt.wall.total_s();
    attempts_s += attempt.wall.total_s();
    if (!has_mfu(attempt)) {
      if (attempt.steps > 0) qualify(mfu, Certainty::kLowerBound, "an earlier attempt's FLOPs are not known");
      continue;
    }
    used.low += attempt.world_size * attempt.at_peak_s.low;
    used.high += attempt.world_size * attempt.at_peak_s.high;
    if (mfu.exact()) qualify(mfu, attempt.mfu.certainty, attempt.mfu.reason);
  }
  const double available_s = gpu_s * total_s / attempts_s;
  if (mfu.range) mfu.range = {used.low / available_s, used.high / available_s};
  if (mfu.value) mfu.value = used.low / available_s;
  return mfu;
}

}  // namespace

Attempt summarize_attempt(const Report& report) {
  const PackedRank& reference_rank = longest_lived(report.ranks).result;
  Attempt attempt{.world_size = report.world_size,
                  .ranks = static_cast<int>(report.ranks.size()),
                  .step_time_s = report.performance.step_time_s,
                  .mfu = report.performance.throughput.mfu,
                  .at_peak_s = time_at_peak(report),
                  .start_seen = reference_rank.vitals.heartbeat.started_ns.has_value(),
                  .steps_lost = reference_rank.first_step > 0};
  if (!report.diagnoses.empty()) attempt.end = report.diagnoses.front();
  attempt.ends_early = ends_early(reference_rank);
  add_extent(report, reference_rank, attempt);
  split_attempt(report, reference_rank, attempt);
  return attempt;
}

WallTime wall_time_of(std::span<const Attempt> attempts) {
  WallTime time;
  WallSplit& split = time.split;
  for (size_t i = 0; i < attempts.size(); ++i) {
    const Attempt& attempt = attempts[i];
    // A restart lasts from one attempt's last step to the next one's first.
    const double dying_s = i + 1 < attempts.size() ? attempt.after_steps_s : 0;
    (i == 0 ? split.startup_s : split.restarts_s) += attempt.wall.startup_s;
    split.steps_s += attempt.wall.steps_s;
    split.pauses_s += attempt.wall.pauses_s - dying_s;
    split.hangs_s += attempt.wall.hangs_s;
    split.restarts_s += dying_s;
    if (i > 0)
      split.restarts_s += seconds(std::max<int64_t>(0, attempt.start_unix_ns - attempts[i - 1].end_unix_ns));
  }
  time.total_s.value = split.total_s();
  time.mfu = whole_run_mfu(attempts, split.total_s());
  const auto doubt = [&](Certainty of_total, Certainty of_mfu, const char* reason) {
    qualify(time.total_s, of_total, reason);
    qualify(time.mfu, of_mfu, reason);
  };
  if (std::ranges::any_of(attempts, &Attempt::steps_lost))
    doubt(Certainty::kExact, Certainty::kEstimate,
          "the oldest steps are lost, and taken to be like the rest");
  if (std::ranges::any_of(attempts, &Attempt::ends_early))
    doubt(Certainty::kLowerBound, Certainty::kEstimate, "the trace ends before the job did");
  if (attempts.front().number > 0 || attempts.back().number >= std::ssize(attempts))
    doubt(Certainty::kLowerBound, Certainty::kEstimate, "not every attempt's traces are here");
  if (!attempts.front().start_seen)
    doubt(Certainty::kLowerBound, Certainty::kUpperBound, "from the first use of the GPU");
  return time;
}

}  // namespace fastmon
