#include "analyzer/read/progress.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <mutex>

namespace fastmon {

Progress::Progress(int64_t total_bytes) {
  if (!isatty(STDERR_FILENO)) return;
  painter_ = std::jthread([this, total_bytes](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any wake;
    const auto stopped_within = [&](int milliseconds) {
      return wake.wait_for(lock, stop, std::chrono::milliseconds(milliseconds),
                           [&] { return stop.stop_requested(); });
    };
    if (stopped_within(500)) return;
    int width = 0;
    do {
      // Inference still has work to do after the last byte.
      const int64_t percent = std::min<int64_t>(99, 100 * bytes_read_ / std::max<int64_t>(total_bytes, 1));
      width = std::fprintf(stderr, "\rReading traces: %2d%%", static_cast<int>(percent));
    } while (!stopped_within(100));
    std::fprintf(stderr, "\r%*s\r", width, "");
  });
}

}  // namespace fastmon
