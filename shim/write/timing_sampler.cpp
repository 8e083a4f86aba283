#include "shim/write/timing_sampler.h"

namespace fastmon::shim {

void TimingSampler::advance(int64_t steps, uint64_t translated, uint64_t recorded) {
  if (every_ == 0) return;
  if (state_ == State::kOn && steps >= switch_at_step_ && switch_timing_(false)) {
    switch_at_step_ = (steps / every_ + 1) * every_;
    state_ = State::kOff;
  } else if (state_ == State::kOff && steps >= switch_at_step_ && switch_timing_(true)) {
    on_since_record_ = recorded;
    state_ = State::kCatchingUp;
  } else if (state_ == State::kCatchingUp && translated >= on_since_record_) {
    // The writer may have been many steps behind the job. The step in which timing came on is not whole.
    switch_at_step_ = steps + 1 + kWindowSteps;
    state_ = State::kOn;
  }
}

}  // namespace fastmon::shim
