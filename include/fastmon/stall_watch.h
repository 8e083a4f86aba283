// Tells a slow worker from a stalled one, for those who wait for it at the end of a job.
#pragma once

#include <chrono>
#include <cstdint>
#include <ctime>

namespace fastmon {

class StallWatch {
 public:
  static constexpr std::chrono::milliseconds kLookEvery{50};

  StallWatch(clockid_t workers_processor_time, std::chrono::milliseconds patience)
      : clock_(workers_processor_time), patience_(patience) {}

  // Call after each wait of kLookEvery, with a number that the worker's progress changes. True once patience
  // has run out. Looks are counted, not timed, since the whole job may have been suspended meanwhile.
  bool has_stalled(uint64_t progress) {
    // Computing is progress too. Retrying a call now and then takes far less than this.
    constexpr std::chrono::milliseconds kComputing(20);
    timespec time{};
    clock_gettime(clock_, &time);
    const auto computed = std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
    if (idle_looks_ > 0 && (progress != progress_ || computed - computed_ >= kComputing)) idle_looks_ = 0;
    if (idle_looks_ == 0) {
      progress_ = progress;
      computed_ = computed;
    }
    return ++idle_looks_ * kLookEvery >= patience_;
  }

 private:
  clockid_t clock_;
  std::chrono::milliseconds patience_;
  uint64_t progress_ = 0;
  std::chrono::nanoseconds computed_{};
  int idle_looks_ = 0;
};

}  // namespace fastmon
