// Guesses when the work that sampled timing leaves out has ended on the device, from the latest timed steps.
// By the host's clock alone, steps would seem short while the host draws ahead, and the last before the next
// timed ones would get all the time that they owe.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "analyzer/infer/work/account.h"

namespace fastmon {

class UntimedEnds {
 public:
  // Takes a timed step, with its span and timeline.
  void learn(const Account& timed) {
    const Step& step = timed.step;
    lead_ns_[waits(step)] = std::max<int64_t>(timed.gpu_end_ns - timed.host.end_ns, 0);
    const double pace =
        static_cast<double>(step.end_ns - step.start_ns - step.timeline.idle_ns) / size_of(step);
    fastest_pace_ = std::exchange(stale_, false) ? pace : std::min(pace, fastest_pace_);
  }

  int64_t guess_ns(const Account& account, int64_t start_ns) {
    stale_ = true;
    const Step& step = account.step;
    const int64_t by_host_ns = account.host.end_ns + lead_ns_[waits(step)];
    if (waits(step) || account.segment.kind != SegmentKind::kStep) return by_host_ns;
    constexpr double kLongestNs = 1e13;
    return std::max(by_host_ns,
                    start_ns + static_cast<int64_t>(std::min(fastest_pace_ * size_of(step), kLongestNs)));
  }

 private:
  static bool waits(const Step& step) { return step.synchronizations > 0; }
  static double size_of(const Step& step) {
    return 1 + static_cast<double>(step.flops.gemm) + static_cast<double>(step.flops.conv) +
           static_cast<double>(step.flops.attention);
  }

  // How far the host was ahead of the device, in steps that never wait for it and in those that do.
  std::array<int64_t, 2> lead_ns_{};
  double fastest_pace_ = 0;  // The device's busy nanoseconds for a FLOP.
  bool stale_ = true;        // The next timed step begins a new sample.
};

}  // namespace fastmon
