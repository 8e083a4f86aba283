#include "analyzer/report/profiled_steps.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace fastmon {
namespace {

constexpr const char *kHeldUp = "waited_for_profiler", *kThroughout = "profiled_throughout";

bool has_notice(const RankFacts& rank, std::string_view code) {
  return std::ranges::find(rank.notices, code, &Notice::code) != rank.notices.end();
}

// When some rank was in a profiled step, in Unix time.
class ProfiledTimes {
 public:
  void add(int64_t start_ns, int64_t end_ns) {
    auto span = ends_.upper_bound(end_ns);
    while (span != ends_.begin() && std::prev(span)->second >= start_ns) {
      --span;
      start_ns = std::min(start_ns, span->first);
      end_ns = std::max(end_ns, span->second);
      span = ends_.erase(span);
    }
    ends_[start_ns] = end_ns;
  }

  bool holds(int64_t time_ns) const {
    const auto after = ends_.upper_bound(time_ns);
    return after != ends_.begin() && time_ns <= std::prev(after)->second;
  }

  bool empty() const { return ends_.empty(); }

 private:
  std::map<int64_t, int64_t> ends_;  // By their starts. None overlap.
};

void mark_steps(PackedRank& rank, const ProfiledTimes& times) {
  std::vector<Step> steps = rank.steps.unpacked();
  bool held_up = false;
  for (Step& step : steps) {
    // The ranks' steps, and their hosts' clocks, agree less well at the edges.
    const int64_t middle_ns = rank.process.base_ns + std::midpoint(step.start_ns, step.end_ns);
    if (step.partial || !times.holds(middle_ns)) continue;
    step.profiled = step.partial = held_up = true;
  }
  const auto averaged = [](const Step& step) { return !step.partial && !step.warmup; };
  if (std::ranges::any_of(steps, &Step::profiled) && std::ranges::none_of(steps, averaged)) {
    for (Step& step : steps) step.partial = step.partial && !step.profiled;
    steps.front().warmup = true;
    rank.notices.push_back({kThroughout,
                            "The job's own profiler ran in every step after warm-up, so the "
                            "averages are over those steps, and include its cost."});
  } else if (held_up) {
    rank.notices.push_back(
        {kHeldUp, "Steps in which another rank ran a profiler are left out of the averages."});
  } else {
    return;
  }
  rank.steps = PackedList<Step>(steps);
}

}  // namespace

void spread_profiled_steps(std::vector<RankReport>& ranks) {
  ProfiledTimes times;
  for (const RankReport& rank : ranks) {
    if (!has_notice(rank.result, "gave_way")) continue;
    const int64_t base_ns = rank.result.process.base_ns;
    for (const Step& step : rank.result.steps) {
      if (step.profiled) times.add(base_ns + step.start_ns, base_ns + step.end_ns);
    }
  }
  if (times.empty()) return;
  for (RankReport& rank : ranks) mark_steps(rank.result, times);
}

bool profiled_throughout(const RankFacts& rank) { return has_notice(rank, kThroughout); }

// A rank's own profiled steps have no GPU times.
size_t steps_held_up(const PackedRank& rank) {
  size_t count = 0;
  if (!has_notice(rank, kHeldUp)) return count;
  for (const Step& step : rank.steps) count += step.profiled && step.gpu_timed && !step.warmup ? 1 : 0;
  return count;
}

}  // namespace fastmon
