#include "analyzer/infer/vitals/process_table.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <ctime>

namespace fastmon {

int64_t ProcessEntry::started_unix_ns() const {
  constexpr int64_t kSecondNs = 1'000'000'000;
  timespec now{}, up{};
  clock_gettime(CLOCK_REALTIME, &now);
  clock_gettime(CLOCK_BOOTTIME, &up);
  const int64_t booted_ns = (now.tv_sec - up.tv_sec) * kSecondNs + now.tv_nsec - up.tv_nsec;
  return booted_ns + start_ticks * (kSecondNs / sysconf(_SC_CLK_TCK));
}

std::string stat_path(int64_t pid) { return "/proc/" + std::to_string(pid) + "/stat"; }

std::optional<ProcessEntry> parse_process_stat(std::string_view text) {
  constexpr int kState = 3, kStart = 22, kExitCode = 52;  // As proc(5) numbers them.
  const size_t name_end = text.rfind(") ");
  if (name_end == std::string_view::npos) return {};
  text.remove_prefix(name_end + 2);
  ProcessEntry entry;
  for (int field = kState; !text.empty(); ++field) {
    if (field == kState) entry.state = text[0];
    if (field == kStart) std::from_chars(text.begin(), text.end(), entry.start_ticks);
    if (field == kExitCode) std::from_chars(text.begin(), text.end(), entry.wait_status);
    text.remove_prefix(std::min(text.find(' '), text.size() - 1) + 1);
  }
  return entry;
}

std::string machine_of(std::string_view boot_id) {
  constexpr size_t kEnough = 13;
  struct stat space {};
  if (boot_id.size() < kEnough || stat("/proc/self/ns/pid", &space) != 0) return {};
  return std::string(boot_id.substr(0, kEnough)) + "-" + std::to_string(space.st_ino);
}

}  // namespace fastmon
