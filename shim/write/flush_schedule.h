// When to ask CUPTI for its times, in releases that can crash in a flush. A busy job's buffers fill and come
// back unasked, so a flush is needed only for threads that launch little, and for a job that has gone quiet.
#pragma once

#include <cstdint>
#include <utility>

namespace fastmon::shim {

class FlushSchedule {
 public:
  // Called at a steady rate, with the number of launches so far.
  bool is_due(int64_t launches, int64_t now_ns) {
    // Fewer than inference keeps waiting for their times.
    constexpr int64_t kMostLaunches = 100'000;
    constexpr int64_t kBusyNs = 5'000'000'000, kQuietNs = 1'000'000'000;
    const bool quiet = std::exchange(seen_, launches) == launches;
    const bool due = launches - flushed_ >= (quiet ? 1 : kMostLaunches) ||
                     now_ns - flushed_ns_ >= (quiet ? kQuietNs : kBusyNs);
    if (due) flushed_ = launches, flushed_ns_ = now_ns;
    return due;
  }

 private:
  int64_t seen_ = 0, flushed_ = 0, flushed_ns_ = 0;
};

}  // namespace fastmon::shim
