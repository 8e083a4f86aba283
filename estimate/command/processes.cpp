#include "estimate/command/processes.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <system_error>
#include <utility>

#include "estimate/guard/offline.h"
#include "fastmon/process_stat.h"

namespace fastmon {
namespace {

constexpr timespec kMoment{.tv_nsec = 2'000'000}, kRest{.tv_nsec = 40'000'000};

struct ProcessRow {
  pid_t pid, parent, session;
  int64_t cpu_ticks;
};

std::string first_line_of(pid_t pid, const char* file) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/" + file), line);
  return line;
}

std::optional<ProcessRow> read_row(pid_t pid) {
  const std::optional<ProcessStat> process = read_process_stat(pid);
  if (!process || (process->ended() && process->threads <= 1)) return std::nullopt;
  return ProcessRow{pid, process->parent, process->session, process->user_ticks + process->system_ticks};
}

// The living processes that `is_root` picks, and all below them.
std::vector<ProcessRow> family(const std::function<bool(const ProcessRow&)>& is_root) {
  std::vector<ProcessRow> found, others;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (const auto row = pid > 0 ? read_row(pid) : std::nullopt)
      (is_root(*row) ? found : others).push_back(*row);
  }
  for (size_t i = 0; i < found.size(); ++i) {
    const pid_t parent = found[i].pid;
    std::ranges::copy_if(others, std::back_inserter(found),
                         [&](const auto& row) { return row.parent == parent; });
  }
  return found;
}

std::vector<ProcessRow> family_of(pid_t leader) {
  return family([&](const ProcessRow& row) { return row.pid == leader || row.session == leader; });
}

// It removes the job's named semaphores and shared memory once the others are dead, and then ends.
bool is_resource_tracker(const ProcessRow& row) {
  return first_line_of(row.pid, "cmdline").find("from multiprocessing.resource_tracker") != std::string::npos;
}

// All are frozen before any is killed, so that none reports or acts on another's death.
void kill_all(const std::function<std::vector<ProcessRow>()>& list) {
  constexpr int kRoundsToTidy = 200, kMostRounds = 2000;
  for (int round = 0; round < kMostRounds; ++round) {
    std::vector<ProcessRow> rows = list();
    if (rows.empty()) return;
    if (round < kRoundsToTidy) std::erase_if(rows, is_resource_tracker);
    for (const int signal : {SIGSTOP, SIGKILL}) {
      for (const ProcessRow& row : rows) ::kill(row.pid, signal);
    }
    nanosleep(&kMoment, nullptr);
  }
}

void enter_child(const Variables& variables) {
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  if (isatty(STDIN_FILENO) != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  for (const auto& [name, value] : variables)
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
}

}  // namespace

ProcessKeeper::ProcessKeeper() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::signal(SIGCHLD, SIG_DFL);  // Ignoring it would lose the exit code.
  sigemptyset(&awaited_);
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&awaited_, signal);  // As under nohup.
  }
  sigprocmask(SIG_BLOCK, &awaited_, &before_);
}

ProcessKeeper::~ProcessKeeper() { sigprocmask(SIG_SETMASK, &before_, nullptr); }

void ProcessKeeper::rest() const {
  if (const int signal = sigtimedwait(&awaited_, nullptr, &kRest); signal > 0) throw Interrupted{signal};
}

void kill_orphans() {
  kill_all([] { return family([](const ProcessRow& row) { return row.parent == getpid(); }); });
  while (waitpid(-1, nullptr, WNOHANG) > 0) {
  }
}

JobProcess::JobProcess(const std::vector<std::string>& command, const Variables& variables, JobGuard* guard) {
  if (guard != nullptr) guard->prepare();
  leader_ = fork();
  if (leader_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (leader_ == 0) {
    enter_child(variables);
    switch_trackers_off();
    if (guard != nullptr) guard->confine();
    become(command);
  }
  if (guard != nullptr) guard->serve(leader_);
}

std::optional<int> JobProcess::status() {
  if (int status = 0; !status_ && next_child_event(leader_, &status) == leader_) status_ = status;
  return status_;
}

std::vector<pid_t> JobProcess::living() const {
  std::vector<pid_t> pids;
  for (const ProcessRow& row : family_of(leader_)) pids.push_back(row.pid);
  return pids;
}

double JobProcess::cpu_seconds() const {
  int64_t ticks = 0;
  for (const ProcessRow& row : family_of(leader_)) ticks += row.cpu_ticks;
  return static_cast<double>(ticks) / static_cast<double>(sysconf(_SC_CLK_TCK));
}

void JobProcess::kill() {
  if (std::exchange(killed_, true)) return;
  kill_all([this] { return family_of(leader_); });
  status();
}

void become(const std::vector<std::string>& command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execvp(words[0], words.data());
  const int error = errno;
  std::fprintf(stderr, "fastmon: cannot run %s: %s\n", words[0], std::strerror(error));
  _exit(error == ENOENT ? kNotFound : kCannotRun);
}

}  // namespace fastmon
