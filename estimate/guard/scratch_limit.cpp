#include "estimate/guard/scratch_limit.h"

#include <cstdio>
#include <thread>

#include "estimate/guard/scratch.h"

namespace fastmon::guard {

ScratchLimit::ScratchLimit(std::filesystem::path folder, int64_t bytes, const Family& family)
    : folder_(std::move(folder)), family_(family), most_bytes_(bytes) {
  constexpr uintmax_t kUsualBytes = uintmax_t{10} << 30;
  if (bytes == 0)
    most_bytes_ = static_cast<int64_t>(std::min(kUsualBytes, std::filesystem::space(folder_).available / 2));
}

void ScratchLimit::claim(int64_t bytes, const std::string& file) {
  // The last measurement may include files that are gone.
  if (bytes > most_bytes_ - used_bytes_) used_bytes_ = disk_usage(folder_, family_.living());
  if (bytes <= most_bytes_ - used_bytes_) {
    used_bytes_ += bytes;
    return;
  }
  if (!overdrawn_) file_ = file;
  overdrawn_ = true;
  throw ScratchFull{};
}

bool ScratchLimit::enforce() {
  constexpr int kMostSeconds = 10;
  if (const auto now = std::chrono::steady_clock::now(); now - listed_ > std::chrono::seconds(1)) {
    processes_ = family_.living();
    listed_ = now;
  }
  int64_t bytes = used_bytes_ = disk_usage(folder_, processes_);
  if (bytes <= most_bytes_ && !overdrawn_) return false;
  // The trace lags behind the job, so the shim gets the time to write the steps so far.
  family_.freeze();
  for (int second = 0; second < kMostSeconds; ++second) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    if (const int64_t before = std::exchange(bytes, disk_usage(folder_, family_.living())); bytes == before)
      break;
  }
  reached_ = true;
  family_.kill();
  return true;
}

std::string ScratchLimit::reason() const {
  char limit[32];
  std::snprintf(limit, sizeof limit, "%.3g GiB", static_cast<double>(most_bytes_) / (1 << 30));
  return (overdrawn_ ? "writing to " + file_ + " needed" : "its files took") + " more than the " + limit +
         " of scratch space; --scratch allows more";
}

}  // namespace fastmon::guard
