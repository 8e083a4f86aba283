#include "nullgpu/common/support.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <set>

namespace nullgpu {
namespace {

constexpr int64_t kNsPerSecond = 1'000'000'000;

struct Warnings {
  std::mutex mutex;
  std::set<std::string> printed;
};

}  // namespace

void warn_once(const std::string& message) {
  auto& warnings = immortal<Warnings>();
  const std::lock_guard lock(warnings.mutex);
  if (!warnings.printed.insert(message).second) return;
  std::fprintf(stderr, "nullgpu: %s\n", message.c_str());
  const char* path = std::getenv("NULLGPU_LOG");
  if (std::FILE* log = path != nullptr ? std::fopen(path, "ae") : nullptr) {
    std::fprintf(log, "nullgpu: %s\n", message.c_str());
    std::fclose(log);
  }
}

long report_missing(const char* call, long status) {
  warn_once(std::string(call) + " is not implemented");
  return status;
}

void copy_text(char* destination, size_t capacity, std::string_view text) {
  if (capacity > 0) destination[text.copy(destination, capacity - 1)] = '\0';
}

int64_t now_ns() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kNsPerSecond + time.tv_nsec;
}

void sleep_until(int64_t time_ns) {
  if (time_ns <= now_ns()) return;
  const timespec time{time_ns / kNsPerSecond, time_ns % kNsPerSecond};
  while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, nullptr) == EINTR) {
  }
}

}  // namespace nullgpu
