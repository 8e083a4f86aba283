#include "analyzer/cli/signal_witness.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <span>
#include <string_view>

namespace fastmon {
namespace {

// `pkill fastmon` misses the job, so it must miss the witness. `pkill -f train.py` must hit both. So "fastmon
// run" goes from the command line and the job's words stay.
void drop_fastmons_name() {
  constexpr std::string_view kName = "witness";
  prctl(PR_SET_NAME, kName.data());
  prctl(PR_SET_DUMPABLE, 0);  // Hides the executable's name from pidof.
  char* words = program_invocation_name;
  const size_t program = std::strlen(words) + 1, size = program + std::strlen(words + program);
  std::memset(words, ' ', size);
  kName.copy(words, size);
}

[[noreturn]] void report_signals(int pipe) {
  drop_fastmons_name();
  sigset_t all;
  sigfillset(&all);
  while (true) {
    const int signal = sigwaitinfo(&all, nullptr);
    const auto byte = static_cast<unsigned char>(signal);
    if (signal > 0 && write(pipe, &byte, 1) < 0 && errno == EPIPE) _exit(0);
  }
}

}  // namespace

pid_t fork_helper() {
  const pid_t parent = getpid(), child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  return 0;
}

SignalWitness::SignalWitness(Group group) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return;
  process_ = fork_helper();
  if (process_ == 0) report_signals(ends[1]);
  if (process_ > 0 && group == Group::kOwn) setpgid(process_, process_);
  close(ends[1]);
  pipe_ = ends[0];
}

SignalWitness::~SignalWitness() {
  // One that has ended may have been reaped, and its id given to another process.
  if (process_ > 0 && waitpid(process_, nullptr, WNOHANG) == 0) {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
  if (pipe_ >= 0) close(pipe_);
}

void SignalWitness::collect(Clock::time_point now) {
  constexpr std::chrono::seconds kMemory(5);
  std::erase_if(sightings_, [&](const Sighting& sighting) { return now - sighting.time > kMemory; });
  std::array<unsigned char, 256> signals{};
  const ssize_t count = pipe_ < 0 ? -1 : read(pipe_, signals.data(), signals.size());
  if (count == 0) {
    close(pipe_);
    pipe_ = -1;
  }
  for (const int signal : std::span(signals).first(static_cast<size_t>(std::max<ssize_t>(count, 0))))
    sightings_.push_back({signal, now, false});
}

bool SignalWitness::saw(int signal, Clock::time_point time, Clock::duration margin) {
  return claim(signal, time, margin, false) || claim(signal, time, margin, true);
}

bool SignalWitness::saw_another(int signal, Clock::time_point time, Clock::duration margin) {
  return claim(signal, time, margin, false);
}

bool SignalWitness::claim(int signal, Clock::time_point time, Clock::duration margin, bool again) {
  const auto found = std::ranges::find_if(sightings_, [&](const Sighting& sighting) {
    return sighting.signal == signal && sighting.claimed == again &&
           std::chrono::abs(sighting.time - time) <= margin;
  });
  if (found == sightings_.end()) return false;
  found->claimed = true;
  return true;
}

}  // namespace fastmon
