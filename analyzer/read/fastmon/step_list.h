// One rank's steps and pauses, put together from summaries of which some may be merged or lost.
#pragma once

#include <vector>

#include "analyzer/infer/format/summary_format.h"

namespace fastmon {

class StepList {
 public:
  // False if its number has been taken. Lost steps before it come out of `spare_steps`.
  bool add(int64_t number, Step&& step, const StepTensors& tensors, int64_t& spare_steps);
  void add(const trace::MergedLine& line);
  void add(trace::BetweenLine&& line);
  void start_over(bool keep_steps);

  bool empty() const { return steps_.empty() && merged_.empty(); }

  // Adds the lists, the leak and notices of what is lost to a result that a snapshot has filled.
  // Returns how many merged steps it lists.
  int64_t fill(const trace::RankLine& snapshot, int64_t spare_steps, RankResult& result);

 private:
  void bridge(int64_t missing, int64_t until_ns);
  int64_t spread_merged(int64_t most, RankResult& result);

  std::vector<trace::MergedLine> merged_;  // They come before all others.
  int64_t first_ = 0;                      // The number of the first of `steps_`.
  std::vector<Step> steps_;
  std::vector<StepTensors> tensors_, discarded_;
  std::vector<Pause> pauses_;
  std::vector<CollectiveRun> outside_;
  int64_t bridged_ = 0;
};

}  // namespace fastmon
