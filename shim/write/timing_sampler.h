// Decides when CUPTI times kernels, under FASTMON_TIMING=sampled: in the first steps, then in a few of every
// so many. Going by the step's number makes all ranks time the same steps.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace fastmon::shim {

class TimingSampler {
 public:
  static constexpr int64_t kFirstSteps = 20;  // More than warm-up ever takes.
  static constexpr int64_t kWindowSteps = 6;

  // With `every` 0, timing stays on. `switch_timing` gives false if this is no moment to switch.
  TimingSampler(int64_t every, std::function<bool(bool on)> switch_timing)
      : every_(every), switch_timing_(std::move(switch_timing)) {}

  // The job has made `recorded` records, and `steps` were found in the first `translated` of them.
  void advance(int64_t steps, uint64_t translated, uint64_t recorded);

 private:
  enum class State : uint8_t { kOn, kOff, kCatchingUp };

  const int64_t every_;
  const std::function<bool(bool)> switch_timing_;
  State state_ = State::kOn;
  int64_t switch_at_step_ = kFirstSteps;
  uint64_t on_since_record_ = 0;
};

}  // namespace fastmon::shim
