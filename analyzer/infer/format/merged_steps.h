// Many steps as one record, with every sum exact.
#pragma once

#include <vector>

#include "analyzer/infer/format/summary_format.h"

namespace fastmon {

class StepSum {
 public:
  StepSum(const Step& step, const StepTensors& tensors);

  // Steps that differ in any mark, such as warm-up, count differently in a report and must stay apart.
  bool is_like(const StepSum& other) const { return marks_ == other.marks_; }
  void add(const StepSum& other);
  void mark_as_warmup() { marks_.front() = 1; }

  int64_t steps() const { return steps_; }
  int64_t duration_ns() const { return duration_ns_; }

  // Without its device, number and start.
  trace::MergedLine line() const;

 private:
  int64_t steps_ = 1, duration_ns_;
  std::vector<__int128> sums_;  // A few hours of FLOPs fill 64 bits.
  std::vector<uint8_t> marks_;  // The first is the warm-up.
  StepTensors memory_;
};

// Appends the line's steps from the one at `from` on, one after the other in time.
void spread_steps(const trace::MergedLine& line, int64_t from, std::vector<Step>& steps,
                  std::vector<StepTensors>& tensors);

}  // namespace fastmon
