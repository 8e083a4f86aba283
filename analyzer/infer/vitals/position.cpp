#include "analyzer/infer/vitals/position.h"

#include <algorithm>

namespace fastmon {

void PositionTracker::add(WorkRole work, const Event& event) {
  at_.time_ns = event.time_ns;
  if (event.phase == Phase::kBackward) {
    if (at_.step < 0) begin_step();
    passes_ += at_.phase == Phase::kForward || at_.phase == Phase::kUnknown || updated_ ? 1 : 0;
    at_.phase = Phase::kBackward;
    updated_ = false;
  } else if (work == WorkRole::kMatmul) {
    if (at_.phase != Phase::kForward) begin_forward();
    // Without a backward thread, the finder alone counts.
    while (passes_ == 0 && at_.step < steps_found_) begin_step();
  } else if (work == WorkRole::kUpdate && at_.step >= 0) {
    updated_ = true;
    at_.phase = Phase::kOptimizer;
  }
}

void PositionTracker::take_count(const StepCount& count) {
  steps_found_ = count.steps;
  passes_per_step_ = count.passes_per_step;
  first_pass_ = passes_ - count.passes_since;
}

void PositionTracker::begin_forward() {
  if (passes_ > 0 && passes_per_step_ > 0) {
    // Several updates in one step, as of a generator and its critic, are known once a step has been found.
    const int64_t step = steps_found_ + (passes_ - first_pass_) / passes_per_step_;
    if (step > at_.step) begin_step();
    at_.step = step;
  } else if (at_.step < 0 || updated_) {
    begin_step();
  }
  at_.phase = Phase::kForward;
  updated_ = false;
}

void PositionTracker::begin_step() {
  // The first step holds start-up work, and says little about the next.
  if (at_.step > 0) {
    std::shift_left(latest_steps_ns_.begin(), latest_steps_ns_.end(), 1);
    latest_steps_ns_.back() = at_.time_ns - step_began_ns_;
  }
  step_began_ns_ = at_.time_ns;
  ++at_.step;
}

RunPosition PositionTracker::now() const {
  RunPosition position = at_;
  if (steps_found_ > 0) position.step = std::max(position.step, steps_found_);
  if (passes_ == 0 && steps_found_ > 0 && position.phase == Phase::kForward) position.phase = Phase::kUnknown;
  return position;
}

// The median, so that one pause does not count.
int64_t PositionTracker::step_ns() const {
  auto sorted = latest_steps_ns_;
  std::ranges::sort(sorted);
  return sorted[1] > 0 ? sorted[1] : sorted[2];
}

}  // namespace fastmon
