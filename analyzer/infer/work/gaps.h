// Where the job's own profiler had the GPU's times. A step that touches such a gap ran slower than the
// others, or holds the profiler's setting up or exporting, so its time says nothing of the job.
#pragma once

#include <cstdint>
#include <deque>

#include "analyzer/infer/rank_result.h"
#include "fastmon/events.h"

namespace fastmon {

class Gaps {
 public:
  void add(const Gap& edge, int64_t time_ns) {
    // Steps take them away, but a job may have none.
    constexpr size_t kMostWaiting = 4096;
    const bool open = !waiting_.empty() && waiting_.back().end_ns == kOpen;
    if (edge.ends) {
      if (open) waiting_.back().end_ns = time_ns;
    } else if (open || waiting_.size() == kMostWaiting) {
      waiting_.back().end_ns = kOpen;
    } else {
      waiting_.push_back({time_ns, kOpen});
    }
  }

  // From here on, a step without times is no sign of a gap.
  void lose_times() { times_lost_ = true; }

  bool times_lost() const { return times_lost_; }

  // Takes the steps in their order, and whether timing was on for their launches. True if this one is marked.
  bool mark(Step& step, bool timing_on) {
    const bool touches = touches_gap(step);
    // Where a step without times ended is a guess, which costs the next one its times too. One that is far
    // too late costs several.
    const bool follows = step.unsampled && (previous_touched_ || (previous_marked_ && timing_on));
    if (touches || follows) step.profiled = step.partial = true;
    previous_touched_ = touches;
    previous_marked_ = step.profiled;
    return step.profiled;
  }

 private:
  static constexpr int64_t kOpen = INT64_MAX;

  bool touches_gap(const Step& step) {
    while (!waiting_.empty() && is_over(waiting_.front(), step)) waiting_.pop_front();
    // Work that was still queued when the gap began has lost its times, and so seems to end before it.
    const bool lost_times = !step.gpu_timed && !step.unsampled && !times_lost_;
    return !waiting_.empty() && (step.end_ns >= waiting_.front().start_ns || lost_times);
  }

  // The mark of a gap's end can be among the records that an overloaded shim drops.
  static bool is_over(const Pause& gap, const Step& step) {
    return step.start_ns > (gap.end_ns == kOpen && step.gpu_timed ? gap.start_ns : gap.end_ns);
  }

  std::deque<Pause> waiting_;
  bool previous_touched_ = false, previous_marked_ = false, times_lost_ = false;
};

}  // namespace fastmon
