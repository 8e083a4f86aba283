// Checks CUPTI's times against the launches that they belong to. CUPTI can accept every call and still
// deliver nothing, or times that fit no launch.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shim/capture/cupti_health.h"
#include "shim/capture/gpu_times.h"

namespace fastmon::shim {

Notice notice_of(const CuptiStop& stop, int64_t start_unix_ns);
Notice zero_times_notice();

class TimeAudit {
 public:
  void add(const Launch& launch);
  void add_library_call() { ++calls_since_launch_; }

  // A few calls in a row may have nothing to compute.
  bool launches_have_ceased() const { return calls_since_launch_ >= 64; }

  // False if no launch has its correlation id. Once the shim is no longer `recording`, work goes on unseen.
  bool add(const TimedWork& work, bool recording);

  int64_t launches() const { return launches_; }

  // `ended`: CUPTI has given all that it will.
  std::optional<Notice> missing_times(bool ended) const;
  std::optional<Notice> unmatched_times(bool ended) const;

 private:
  // Which of 64 neighbouring ids were launched.
  struct Ids {
    uint32_t first = 0;
    uint64_t bits = 0;
  };

  static constexpr size_t kRecent = size_t{1} << 14;

  Ids& ids_near(uint32_t id) { return recent_[id / 64 % kRecent]; }

  std::vector<Ids> recent_ = std::vector<Ids>(kRecent);
  uint32_t latest_id_ = 0;
  int64_t launches_ = 0, kernels_since_time_ = 0, calls_since_launch_ = 0;
  int64_t times_ = 0, all_ns_ = 0, unmatched_ns_ = 0;
  TimedWork longest_unmatched_;
};

}  // namespace fastmon::shim
