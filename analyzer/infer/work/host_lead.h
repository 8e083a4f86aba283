// Places the steps that sampled timing leaves out, which only the host has seen.
#pragma once

#include <algorithm>
#include <array>

#include "analyzer/infer/work/account.h"

namespace fastmon {

// How far the host runs ahead of the device. Without it, the first step after the timed ones would seem short
// and the last before them long.
class HostLead {
 public:
  void learn(const Account& timed) {
    lead_ns_[waits(timed)] = std::max<int64_t>(timed.gpu_end_ns - timed.host.end_ns, 0);
  }

  int64_t likely_end_ns(const Account& account) const {
    return account.host.end_ns + lead_ns_[waits(account)];
  }

 private:
  static size_t waits(const Account& account) { return account.step.synchronizations > 0 ? 1 : 0; }

  std::array<int64_t, 2> lead_ns_{};  // In steps that never wait for the device, and in those that do.
};

}  // namespace fastmon
