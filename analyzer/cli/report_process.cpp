#include "analyzer/cli/report_process.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <string>

#include "analyzer/cli/job_proxy.h"
#include "analyzer/cli/report_command.h"
#include "analyzer/cli/signal_witness.h"
#include "fastmon/stall_watch.h"

namespace fastmon {
namespace {

// It changes with every read or write that returns.
size_t transfers_of(pid_t process) {
  std::string counters;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/io"), counters, '\0');
  return std::hash<std::string>()(counters);
}

sigset_t signals_that_end_the_wait() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  return signals;
}

// A stderr that nobody reads may be the very cause.
void say_no_report(const std::string& cause) {
  pollfd stream{.fd = STDERR_FILENO, .events = POLLOUT};
  if (poll(&stream, 1, 0) == 1) print_error("there is no report: " + cause + ". Try `fastmon report` later.");
}

}  // namespace

void report_apart(const std::function<void()>& report) {
  const pid_t child = fork_helper();
  if (child < 0) return say_no_report(std::string("cannot start a process: ") + std::strerror(errno));
  if (child == 0) {
    try {
      report();
    } catch (const std::exception& error) {
      print_error(error.what());
    }
    _exit(0);
  }
  // What was sent to every process may reach this one after it has ended the job.
  const auto for_job_until = std::chrono::steady_clock::now() + kSignalSpread;
  const sigset_t awaited = signals_that_end_the_wait();
  constexpr timespec kLook{.tv_nsec = std::chrono::nanoseconds(StallWatch::kLookEvery).count()};
  clockid_t processor_time{};
  clock_getcpuclockid(child, &processor_time);
  // The report may itself rest for a second, to see another machine's next heartbeat.
  StallWatch watch(processor_time, std::chrono::milliseconds(1250));
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const int signal = sigtimedwait(&awaited, nullptr, &kLook);
    const bool stalled = signal < 0 && watch.has_stalled(transfers_of(child));
    if (stalled || (signal > 0 && signal != SIGCHLD && std::chrono::steady_clock::now() > for_job_until)) {
      kill(child, SIGKILL);
      if (stalled) say_no_report("the trace folder does not answer");
      return;
    }
  }
  if (WIFSIGNALED(status)) say_no_report(std::string("it failed (") + strsignal(WTERMSIG(status)) + ")");
}

}  // namespace fastmon
