// What /proc says of a process, by which the shim names itself and the analyzer finds it again.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace fastmon {

inline constexpr const char* kBootIdPath = "/proc/sys/kernel/random/boot_id";

struct ProcessEntry {
  char state = '?';
  int64_t start_ticks = 0;  // With the process id, unique until the next boot.
  int32_t wait_status = -1;

  bool ended() const { return state == 'Z' || state == 'X'; }
  int64_t started_unix_ns() const;
};

std::string stat_path(int64_t pid);
std::optional<ProcessEntry> parse_process_stat(std::string_view text);

// Equal for two processes just if an id means the same process to both.
std::string machine_of(std::string_view boot_id);

}  // namespace fastmon
