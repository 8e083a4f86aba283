#include "analyzer/report/false_steps.h"

#include <algorithm>
#include <map>

#include "fastmon/thresholds.h"

namespace fastmon {
namespace {

constexpr const char* kWaited = "waited_for_pause";

using Pauses = std::map<int64_t, int64_t>;  // The longest on any rank, by the number of the step after it.

void add_long_pauses(const PackedRank& rank, Pauses& pauses) {
  int64_t end_ns = 0, duration_ns = 0;
  for (auto step = rank.steps.begin(); step != rank.steps.end(); ++step) {
    if (const int64_t pause_ns = step->start_ns - end_ns; step.index() > 0 && pause_ns > duration_ns) {
      int64_t& longest_ns = pauses[rank.first_step + static_cast<int64_t>(step.index())];
      longest_ns = std::max(longest_ns, pause_ns);
    }
    end_ns = step->end_ns;
    duration_ns = duration_of(*step);
  }
}

// The wait is in a barrier at the end of one step, or in the first collective of the next.
void mark_waits(PackedRank& rank, const Pauses& pauses) {
  std::vector<Step> steps = rank.steps.unpacked();
  bool marked = false;
  for (const auto& [number, pause_ns] : pauses) {
    for (const int64_t index : {number - 1 - rank.first_step, number - rank.first_step}) {
      if (index < 1 || index + 1 >= std::ssize(steps)) continue;
      const auto step = steps.begin() + index;
      const int64_t usual_ns = std::min(duration_of(step[-1]), duration_of(step[1]));
      if (static_cast<double>(duration_of(*step) - usual_ns) >=
          threshold::kWaitedShareOfPause * static_cast<double>(pause_ns))
        step->partial = marked = true;
    }
  }
  if (!marked) return;
  rank.steps = PackedList<Step>(steps);
  rank.notices.push_back(
      {kWaited, "Steps that waited for another rank's pause are left out of the averages."});
}

}  // namespace

void mark_waits_for_pauses(std::vector<RankReport>& ranks) {
  const auto count_of = [](const RankReport& rank) { return rank.result.pauses.size(); };
  const size_t fewest = count_of(*std::ranges::min_element(ranks, {}, count_of));
  Pauses pauses;
  for (const RankReport& rank : ranks) {
    if (rank.result.process.source == Source::kShim && count_of(rank) > fewest)
      add_long_pauses(rank.result, pauses);
  }
  if (pauses.empty()) return;
  for (RankReport& rank : ranks) mark_waits(rank.result, pauses);
}

size_t waits_for_pauses(const PackedRank& rank) {
  size_t count = 0;
  if (std::ranges::count(rank.notices, kWaited, &Notice::code) == 0) return count;
  for (auto step = rank.steps.begin(); step != rank.steps.end(); ++step) {
    const bool inside = step.index() > 0 && step.index() + 1 < rank.steps.size();
    count += inside && step->partial && !step->profiled && step->gpu_timed && !step->warmup ? 1 : 0;
  }
  return count;
}

bool failed_in_first_step(const RankFacts& rank) {
  const auto fatal = [](const auto& fault) { return fault && !fault->survived && fault->at.step <= 0; };
  return rank.vitals.last.step <= 0 && (fatal(rank.vitals.oom) || fatal(rank.vitals.error));
}

void mark_layers_of_a_failed_pass(std::vector<RankReport>& ranks) {
  for (RankReport& rank : ranks) {
    if (!failed_in_first_step(rank.result) || rank.result.steps.size() < 2) continue;
    std::vector<Step> steps = rank.result.steps.unpacked();
    for (Step& step : steps) step.partial = true;
    rank.result.steps = PackedList<Step>(steps);
  }
}

}  // namespace fastmon
