#include "estimate/guard/family.h"

#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <filesystem>
#include <map>

#include "estimate/guard/job_thread.h"
#include "estimate/guard/system.h"
#include "fastmon/process_stat.h"

namespace fastmon::guard {
namespace {

struct Kinship {
  pid_t parent = 0;
  bool ended = false;
};

Kinship kinship_of(pid_t pid) {
  const std::optional<ProcessStat> process = read_process_stat(pid);
  return process ? Kinship{process->parent, process->ended()} : Kinship{.ended = true};
}

std::vector<pid_t> numbers_in(const std::string& folder) {
  std::vector<pid_t> numbers;
  std::error_code gone;
  for (std::filesystem::directory_iterator entry(folder, gone), end; entry != end; entry.increment(gone)) {
    if (const long number = std::strtol(entry->path().filename().c_str(), nullptr, 10); number > 0)
      numbers.push_back(static_cast<pid_t>(number));
  }
  return numbers;
}

std::multimap<pid_t, pid_t> children_by_parent() {
  std::multimap<pid_t, pid_t> children;
  for (const pid_t pid : numbers_in("/proc")) children.emplace(kinship_of(pid).parent, pid);
  return children;
}

}  // namespace

Family::Family() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (const auto& [parent, child] : children_by_parent()) {
    if (parent == getpid()) strangers_.insert(child);
  }
}

bool Family::has(pid_t process_or_thread) const {
  for (pid_t pid = process_or_thread; pid > 0 && !strangers_.contains(pid);) {
    pid = kinship_of(pid).parent;
    if (pid == getpid()) return true;
  }
  return false;
}

std::vector<pid_t> Family::living() const {
  const std::multimap<pid_t, pid_t> children = children_by_parent();
  std::vector<pid_t> found{getpid()};
  for (size_t i = 0; i < found.size(); ++i) {
    for (auto [child, end] = children.equal_range(found[i]); child != end; ++child) {
      if (!strangers_.contains(child->second)) found.push_back(child->second);
    }
  }
  // A process lives on after its first thread has ended.
  std::erase_if(found, [](pid_t pid) {
    return pid == getpid() || (kinship_of(pid).ended && numbers_in(JobThread(pid).entry("task")).size() < 2);
  });
  return found;
}

void Family::reap_orphans(const std::set<pid_t>& leaders) const {
  siginfo_t any{};
  if (waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) != 0 || any.si_pid == 0) return;
  for (const auto& [parent, child] : children_by_parent()) {
    if (parent == getpid() && !leaders.contains(child) && kinship_of(child).ended)
      waitpid(child, nullptr, WNOHANG);
  }
}

void Family::freeze() const {
  for (const pid_t process : living()) {
    for (const pid_t thread : numbers_in(JobThread(process).entry("task"))) {
      if (!JobThread(thread).is_fastmon() && ptrace(PTRACE_SEIZE, thread, 0, 0) == 0)
        ptrace(PTRACE_INTERRUPT, thread, 0, 0);
    }
  }
}

// All are stopped before any is killed, so that none reports or acts on another's death.
bool Family::kill() const {
  const std::vector<pid_t> processes = living();
  for (const int signal : {SIGSTOP, SIGKILL}) {
    for (const pid_t pid : processes) ::kill(pid, signal);
  }
  return !processes.empty();
}

}  // namespace fastmon::guard
