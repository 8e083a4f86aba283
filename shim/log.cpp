#include "shim/log.h"

#include <fcntl.h>
#include <pthread.h>
#include <spdlog/details/log_msg.h>
#include <spdlog/pattern_formatter.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <mutex>

namespace fastmon::shim {
namespace {

std::atomic<int> process_rank{0};

// The latest file known to be meant as stderr.
std::atomic<dev_t> stderr_device{0};
std::atomic<ino_t> stderr_inode{0};

void accept_as_stderr(const struct stat& file) {
  stderr_device = file.st_dev;
  stderr_inode = file.st_ino;
}

bool is_open_twice(const struct stat& file) {
  constexpr int kSearched = 256;
  for (int descriptor = 0; descriptor < kSearched; ++descriptor) {
    struct stat other {};
    if (descriptor != STDERR_FILENO && fstat(descriptor, &other) == 0 && other.st_dev == file.st_dev &&
        other.st_ino == file.st_ino)
      return true;
  }
  return false;
}

// A job that has closed its stderr gets the number back for its next file, which may hold its results. One
// that redirects stderr does so with dup2, which clears close-on-exec and leaves the first descriptor open.
bool leads_to_stderr() {
  struct stat file {};
  if (fstat(STDERR_FILENO, &file) != 0) return false;
  if (file.st_dev == stderr_device && file.st_ino == stderr_inode) return true;
  if (fcntl(STDERR_FILENO, F_GETFD) != 0 || (!S_ISCHR(file.st_mode) && !is_open_twice(file))) return false;
  accept_as_stderr(file);
  return true;
}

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

void remember_stderr() {
  struct stat file {};
  if (fstat(STDERR_FILENO, &file) == 0 && fcntl(STDERR_FILENO, F_GETFD) == 0) accept_as_stderr(file);
}

// The first local time reads the environment, which the job may be changing while the writer runs.
void prepare_log() { tzset(); }

// It leaves the job's own stream and its lock alone.
bool write_to_stderr(std::string_view text) {
  return leads_to_stderr() && write(STDERR_FILENO, text.data(), text.size()) == std::ssize(text);
}

void set_log_rank(int rank) { process_rank = rank; }

void log_line(LogLevel level, int rank, std::string_view message) {
  if (level < read_settings().log_level) return;
  const spdlog::memory_buf_t line = format(level, rank, message);
  write_to_stderr({line.data(), line.size()});
}

void log_warning(std::string_view message) { log_line(LogLevel::kWarning, process_rank, message); }
void log_debug(std::string_view message) { log_line(LogLevel::kDebug, process_rank, message); }

}  // namespace fastmon::shim
