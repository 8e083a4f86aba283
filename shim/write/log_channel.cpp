#include "shim/write/log_channel.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <deque>
#include <mutex>
#include <optional>

#include "shim/log.h"
#include "shim/thin/log_frames.h"

namespace fastmon::shim {
namespace {

constexpr size_t kMostWaitingFrames = 2048;

struct LogChannel {
  std::mutex queueing, writing;
  std::optional<LogFramer> framer;
  std::deque<std::string> waiting;
};

LogChannel& channel() {
  static LogChannel instance;
  return instance;
}

// Most of a pipe or socket is left to the job, whose own writes would hang on one that the shim had filled.
bool stderr_has_room() {
  constexpr int kShare = 4, kUsualPipeBytes = 64 << 10;
  pollfd stream{.fd = STDERR_FILENO, .events = POLLOUT};
  if (poll(&stream, 1, 0) != 1 || stream.revents != POLLOUT) return false;
  int unread = 0;
  const int pipe_bytes = fcntl(STDERR_FILENO, F_GETPIPE_SZ);
  ioctl(STDERR_FILENO, pipe_bytes > 0 ? FIONREAD : TIOCOUTQ, &unread);
  return unread < (pipe_bytes > 0 ? pipe_bytes : kUsualPipeBytes) / kShare;
}

}  // namespace

void open_log_channel(const ProcessInfo& process, const std::string& step_kernel) {
  const std::lock_guard lock(channel().queueing);
  channel().framer.emplace(process, step_kernel);
}

void send_to_log(std::string_view lines) {
  LogChannel& log = channel();
  {
    const std::lock_guard lock(log.queueing);
    if (!log.framer) return;
    for (std::string& frame : log.framer->frames_of(lines)) log.waiting.push_back(std::move(frame));
    while (log.waiting.size() > kMostWaitingFrames) log.waiting.pop_front();
  }
  drain_log_channel();
}

bool drain_log_channel() {
  LogChannel& log = channel();
  const std::unique_lock writing(log.writing, std::try_to_lock);
  while (writing) {
    std::unique_lock lock(log.queueing);
    if (log.waiting.empty()) return true;
    if (!stderr_has_room()) break;
    const std::string frame = std::move(log.waiting.front());
    log.waiting.pop_front();
    lock.unlock();
    write_to_stderr(frame);
  }
  return false;
}

}  // namespace fastmon::shim
