#include "analyzer/cli/run_command.h"

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>

#include "analyzer/cli/own_files.h"
#include "analyzer/estimate/processes.h"
#include "analyzer/read/fastmon/reader.h"
#include "analyzer/read/input_error.h"
#include "fastmon/trace_format.h"

namespace fastmon {
namespace {

namespace fs = std::filesystem;

constexpr int kForwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM};

void preload_shim() {
  const std::string shim = shim_path();
  const char* others = std::getenv("LD_PRELOAD");
  // The shim goes first, as the others may be the very libraries that it wraps.
  setenv("LD_PRELOAD", (others != nullptr && *others != '\0' ? shim + ":" + others : shim).c_str(), 1);
}

// A file in which each process of the job names its trace. It lies with the traces where it can, since ranks
// on other machines may see that folder.
class TraceList {
 public:
  TraceList() {
    const char* chosen = std::getenv("FASTMON_DIR");
    std::error_code refused;
    const fs::path folder =
        fs::absolute(chosen != nullptr && *chosen != '\0' ? chosen : "fastmon-traces", refused);
    if (mkdir(folder.c_str(), 0755) == 0) made_folder_ = folder;
    for (const fs::path& place : {folder, fs::temp_directory_path(refused)}) {
      std::string path = place / ".fastmon-run-XXXXXX";
      if (const int descriptor = mkstemp(path.data()); descriptor >= 0) {
        close(descriptor);
        path_ = path;
        break;
      }
    }
    setenv("FASTMON_TRACE_LIST", path_.c_str(), 1);
  }

  ~TraceList() {
    unlink(path_.c_str());
    rmdir(made_folder_.c_str());  // Only if it is empty.
  }

  // An empty path is a process that could not write its trace.
  std::set<std::string> read() const {
    std::set<std::string> paths;
    std::ifstream list(path_);
    for (std::string path; std::getline(list, path, '\0');) paths.insert(path);
    return paths;
  }

 private:
  std::string path_, made_folder_;
};

int run_and_wait(const std::vector<std::string>& command) {
  sigset_t awaited, before;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  for (const int number : kForwarded) sigaddset(&awaited, number);
  sigprocmask(SIG_BLOCK, &awaited, &before);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);  // Ignoring it would lose the exit code.

  const pid_t child = fork();
  if (child < 0) throw InputError(std::string("cannot start a process: ") + std::strerror(errno));
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // The one signal that cannot be passed on.
    std::signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &before, nullptr);
    become(command);
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t signal{};
    if (sigwaitinfo(&awaited, &signal) < 0 || signal.si_signo == SIGCHLD) continue;
    // A key pressed at the terminal has reached the whole group already.
    const bool from_keyboard =
        signal.si_code == SI_KERNEL && signal.si_signo != SIGHUP && signal.si_signo != SIGALRM;
    if (!from_keyboard) kill(child, signal.si_signo);
  }
  // What was meant for the job must not end the report.
  constexpr timespec kNow{};
  while (sigtimedwait(&awaited, nullptr, &kNow) > 0) {
  }
  sigprocmask(SIG_SETMASK, &before, nullptr);
  return status;
}

std::string run_of(const fs::path& trace) {
  std::string header;
  std::getline(std::ifstream(trace), header);
  return read_fastmon_header(header).value_or(ProcessInfo{}).run;
}

// The listed traces, and those of the same runs that other nodes wrote beside them.
std::vector<std::string> with_their_peers(const std::set<std::string>& listed) {
  std::set<std::string> runs;
  std::set<fs::path> folders;
  for (const std::string& trace : listed) {
    if (const std::string run = run_of(trace); !run.empty()) runs.insert(run);
    folders.insert(fs::path(trace).parent_path());
  }
  std::vector<std::string> traces;
  for (const fs::path& folder : folders) {
    std::error_code gone;
    for (const fs::directory_entry& file : fs::directory_iterator(folder, gone)) {
      if (file.path().extension() == trace::kExtension && file.is_regular_file(gone) &&
          runs.contains(run_of(file))) {
        traces.push_back(file.path());
      }
    }
  }
  return traces;
}

const char* why_no_trace(bool used_cuda) {
  if (used_cuda) return "it could not be written, or was removed. Set FASTMON_DIR to a writable folder.";
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (driver == nullptr) {
    return "no process used CUDA, and this machine has no NVIDIA driver (libcuda.so.1). Run the job on a "
           "machine with a GPU, or under scripts/nullgpu.";
  }
  return "no process used CUDA with the shim loaded. Check that the job runs on the GPU, and that it keeps "
         "LD_PRELOAD, which containers, ssh and sudo drop.";
}

}  // namespace

RunOutcome run_command(const std::vector<std::string>& command) {
  if (command.empty()) throw InputError("no command to run; use: fastmon run -- COMMAND...");
  preload_shim();
  const TraceList list;
  const int status = run_and_wait(command);
  RunOutcome outcome;
  outcome.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  outcome.exit_code = outcome.signal != 0 ? 128 + outcome.signal : WEXITSTATUS(status);

  const std::set<std::string> listed = list.read();
  outcome.traces = with_their_peers(listed);
  if (outcome.traces.empty() && outcome.exit_code != kCannotRun && outcome.exit_code != kNotFound) {
    std::fprintf(stderr, "fastmon: there is no trace: %s\n", why_no_trace(!listed.empty()));
  }
  return outcome;
}

int leave_as(const RunOutcome& outcome) {
  if (outcome.signal != 0) {
    std::fflush(nullptr);
    const rlimit no_core{};  // Ours would replace the job's.
    setrlimit(RLIMIT_CORE, &no_core);
    std::signal(outcome.signal, SIG_DFL);
    std::raise(outcome.signal);
  }
  return outcome.exit_code;
}

}  // namespace fastmon
