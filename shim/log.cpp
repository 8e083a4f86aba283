#include "shim/log.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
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

std::string local_time() {
  [[maybe_unused]] static const int guarded =
      pthread_atfork([] { formatting.lock(); }, [] { formatting.unlock(); }, [] { formatting.unlock(); });
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  tm local{};
  char text[64];
  const std::lock_guard lock(formatting);
  localtime_r(&now.tv_sec, &local);
  const size_t length = std::strftime(text, sizeof text, "%Y-%m-%d %H:%M:%S", &local);
  std::snprintf(text + length, sizeof text - length, ".%03ld", now.tv_nsec / 1'000'000);
  return text;
}

std::string format_line(LogLevel level, int rank, std::string_view message) {
  constexpr std::array kLevels{"debug", "info", "warning"};
  std::string text(message);
  std::ranges::replace_if(
      text, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, '?');
  return "[" + local_time() + "] [fastmon] [" + kLevels[static_cast<size_t>(level)] + "] [rank " +
         std::to_string(rank) + "] " + text + "\n";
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
  write_to_stderr(format_line(level, rank, message));
}

void log_warning(std::string_view message) { log_line(LogLevel::kWarning, process_rank, message); }
void log_debug(std::string_view message) { log_line(LogLevel::kDebug, process_rank, message); }

}  // namespace fastmon::shim
