// A line on the terminal that follows a long read. Silent for short ones, and where stderr is no terminal.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace fastmon {

class Progress {
 public:
  explicit Progress(int64_t total_bytes);

  std::atomic<int64_t>* bytes_read() { return &bytes_read_; }

 private:
  std::atomic<int64_t> bytes_read_ = 0;
  std::jthread painter_;
};

}  // namespace fastmon
