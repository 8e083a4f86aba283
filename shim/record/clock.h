// The time of day, at two prices.
#pragma once

#include <time.h>

#include <cstdint>

namespace fastmon::shim {

inline int64_t read_clock_ns(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

inline int64_t unix_ns() { return read_clock_ns(CLOCK_REALTIME); }

// For a record that may take the time of the one before it, to which the writer raises it. It costs a quarter
// of unix_ns(). It is exact for the first call in each tick of the kernel's timer, and so after any pause.
class LaxClock {
 public:
  int64_t read_ns() {
    const int64_t tick_ns = read_clock_ns(CLOCK_REALTIME_COARSE);
    if (tick_ns == tick_ns_) [[likely]] {
      return tick_ns;
    }
    tick_ns_ = tick_ns;
    return unix_ns();
  }

 private:
  int64_t tick_ns_ = 0;
};

}  // namespace fastmon::shim
