#include "shim/log.h"

#include <pthread.h>
#include <spdlog/details/log_msg.h>
#include <spdlog/pattern_formatter.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

namespace fastmon::shim {
namespace {

std::atomic<int> process_rank{0};

// Formatting the time takes a lock in the C library, which a child forked at that moment would inherit.
std::mutex formatting;

spdlog::memory_buf_t format(LogLevel level, int rank, std::string_view message) {
  static spdlog::pattern_formatter formatter("[%Y-%m-%d %H:%M:%S.%e] [fastmon] [%l] [rank %n] %v");
  [[maybe_unused]] static const int guarded =
      pthread_atfork([] { formatting.lock(); }, [] { formatting.unlock(); }, [] { formatting.unlock(); });
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn};

  std::string text(message);
  std::ranges::replace_if(
      text, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, '?');
  const std::string name = std::to_string(rank);
  spdlog::memory_buf_t line;
  const std::lock_guard lock(formatting);
  formatter.format(spdlog::details::log_msg(name, kLevels[static_cast<size_t>(level)], text), line);
  return line;
}

}  // namespace

void set_log_rank(int rank) { process_rank = rank; }

void log_line(LogLevel level, int rank, std::string_view message) {
  if (level < read_settings().log_level) return;
  const spdlog::memory_buf_t line = format(level, rank, message);
  // One write keeps ranks' lines whole, and leaves the job's own stderr stream and its lock alone.
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

void log_warning(std::string_view message) { log_line(LogLevel::kWarning, process_rank, message); }
void log_debug(std::string_view message) { log_line(LogLevel::kDebug, process_rank, message); }

}  // namespace fastmon::shim
