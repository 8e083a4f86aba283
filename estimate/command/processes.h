// The job's processes: started apart from the terminal, and none left behind.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "estimate/guard/job_guard.h"

namespace fastmon {

// Thrown when a signal asks the command to end, so that it tidies up first.
struct Interrupted {
  int signal;
};

// While it lives, orphans come to this process and signals wait for rest().
class ProcessKeeper {
 public:
  ProcessKeeper();
  ProcessKeeper(const ProcessKeeper&) = delete;
  ~ProcessKeeper();

  // Sleeps for a moment. Throws Interrupted.
  void rest() const;

 private:
  sigset_t awaited_{}, before_{};
};

// Kills every process below this one, such as a daemon that left its job's session.
void kill_orphans();

// A variable without a value is removed.
using Variables = std::map<std::string, std::optional<std::string>>;

// A command and all that it starts. Its standard output goes to stderr, which leaves ours to the estimate.
class JobProcess {
 public:
  JobProcess(const std::vector<std::string>& command, const Variables& variables, JobGuard* guard);
  JobProcess(const JobProcess&) = delete;
  ~JobProcess() { kill(); }

  // As waitpid gives it, once the command itself has ended.
  std::optional<int> status();

  std::vector<pid_t> living() const;
  double cpu_seconds() const;  // Of the living.

  // Returns when they are dead. No handler of the job runs, so none can save on its way out.
  void kill();

 private:
  pid_t leader_ = 0;
  std::optional<int> status_;
  bool killed_ = false;
};

inline constexpr int kCannotRun = 126, kNotFound = 127;  // As a shell reports them.

// Replaces this process, or says why not and exits as a shell would.
[[noreturn]] void become(const std::vector<std::string>& command);

}  // namespace fastmon
