// What /proc says of a process.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <ctime>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

namespace fastmon {

inline constexpr const char* kBootIdPath = "/proc/sys/kernel/random/boot_id";

struct ProcessStat {
  char state = '?';  // Of its first thread.
  pid_t parent = 0, session = 0;
  int64_t user_ticks = 0, system_ticks = 0;
  int64_t threads = 0;
  int64_t start_ticks = 0;  // With the process id, unique until the next boot.
  int32_t wait_status = -1;

  bool ended() const { return state == 'Z' || state == 'X'; }
  bool stopped() const { return state == 'T' || state == 't'; }

  int64_t started_unix_ns() const {
    constexpr int64_t kSecondNs = 1'000'000'000;
    timespec now{}, up{};
    clock_gettime(CLOCK_REALTIME, &now);
    clock_gettime(CLOCK_BOOTTIME, &up);
    const int64_t booted_ns = (now.tv_sec - up.tv_sec) * kSecondNs + now.tv_nsec - up.tv_nsec;
    return booted_ns + start_ticks * (kSecondNs / sysconf(_SC_CLK_TCK));
  }
};

inline std::string stat_path(int64_t pid) { return "/proc/" + std::to_string(pid) + "/stat"; }

inline std::optional<ProcessStat> parse_process_stat(std::string_view text) {
  // The program's name comes before the state, and may hold any character.
  const size_t name_end = text.rfind(") ");
  if (name_end == std::string_view::npos) return {};
  text.remove_prefix(name_end + 2);
  ProcessStat process;
  const auto take = [&](auto& number) { std::from_chars(text.begin(), text.end(), number); };
  // The fields are numbered as in proc(5).
  for (int field = 3; !text.empty(); ++field) {
    if (field == 3) process.state = text[0];
    if (field == 4) take(process.parent);
    if (field == 6) take(process.session);
    if (field == 14) take(process.user_ticks);
    if (field == 15) take(process.system_ticks);
    if (field == 20) take(process.threads);
    if (field == 22) take(process.start_ticks);
    if (field == 52) take(process.wait_status);
    text.remove_prefix(std::min(text.find(' '), text.size() - 1) + 1);
  }
  return process;
}

// Nothing if the process is gone. Not for the shim, which must keep its descriptors out of the job's way.
inline std::optional<ProcessStat> read_process_stat(int64_t pid) {
  std::string text;
  std::getline(std::ifstream(stat_path(pid)), text, '\0');
  return parse_process_stat(text);
}

// Equal for two processes just if an id means the same process to both.
inline std::string machine_of(std::string_view boot_id) {
  constexpr size_t kEnough = 13;
  struct stat space {};
  if (boot_id.size() < kEnough || stat("/proc/self/ns/pid", &space) != 0) return {};
  return std::string(boot_id.substr(0, kEnough)) + "-" + std::to_string(space.st_ino);
}

}  // namespace fastmon
