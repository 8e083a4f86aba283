#include "estimate/guard/job_guard.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <mutex>
#include <thread>

#include "analyzer/read/input_error.h"
#include "estimate/guard/early_readers.h"
#include "estimate/guard/file_calls.h"
#include "estimate/guard/filter.h"
#include "estimate/guard/handover.h"
#include "estimate/guard/interruptions.h"
#include "estimate/guard/ipc_objects.h"
#include "estimate/guard/listing.h"
#include "estimate/guard/network.h"
#include "estimate/guard/offline.h"
#include "estimate/guard/process_calls.h"
#include "estimate/guard/redirect.h"
#include "estimate/guard/scratch.h"

namespace fastmon {
namespace {

using namespace guard;

// Signals are for the thread that waits for the job.
std::thread start_without_signals(std::function<void()> work) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread(std::move(work));
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

// Tries all else that the guard needs of the kernel, on a child that waits in its first call.
void check_abilities(int listener, pid_t child) {
  seccomp_notif_addfd nothing{.srcfd = static_cast<uint32_t>(listener)};
  if (ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &nothing) < 0 && errno == EINVAL) fail(ENOSYS);
  static const int kInBoth = 1;
  JobThread(child).read<int>(reinterpret_cast<uint64_t>(&kInBoth));
  if (link_target("/proc/self") != std::to_string(getpid())) fail(ENOENT);
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  const std::string here = link_target("/proc/self/cwd") + "/";
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i)
    text += (i > 0 ? ", " : "") + names[i].substr(names[i].starts_with(here) ? here.size() : 0);
  if (names.size() > kShown) text += " and " + std::to_string(names.size() - kShown) + " more";
  return text;
}

}  // namespace

struct JobGuard::State {
  State(const GuardOptions& chosen, const std::filesystem::path& scratch, FastmonFiles fastmon_files)
      : options(chosen),
        store(scratch),
        limit(scratch, static_cast<int64_t>(chosen.scratch_gib * (1 << 30)), family),
        overlay(scratch, store.path(), family, limit),
        network(overlay, chosen.allow_network) {
    add_file_routes(routes, overlay, limit, fastmon_files == FastmonFiles::kKept);
    add_interruption_routes(routes, overlay);
    early_readers.add_routes(routes);
    listings.add_routes(routes);
    network.add_routes(routes);
    processes.add_routes(routes);
    ipc_objects.add_routes(routes);
  }

  void answer(const Call& call) {
    const std::lock_guard lock(mutex);
    try {
      Answer answer = std::ranges::find(routes, call.number(), &Route::number)->answer(call);
      early_readers.catch_up(call);
      if (answer.kind == Answer::kAllow) call.allow();
      if (answer.kind == Answer::kReturn) call.finish(answer.value);
      if (answer.kind == Answer::kRedirect) redirects.start(call, std::move(answer.rewrite));
    } catch (const ScratchFull&) {
    } catch (const std::system_error& error) {
      call.finish(-error.code().value());
    } catch (const std::exception&) {  // A call that cannot be judged is not made.
      call.finish(-EIO);
    }
  }

  void answer_calls(int listener) {
    // Since Linux 6.6, the two threads can take turns on one processor, which is several times as fast.
    constexpr uint64_t kSetFlags = SECCOMP_IOW(4, __u64), kSynchronousWakeUp = 1;
    ioctl(listener, kSetFlags, kSynchronousWakeUp);
    pollfd events[] = {{listener, POLLIN, 0}, {quit.get(), POLLIN, 0}};
    while (TEMP_FAILURE_RETRY(poll(events, 2, -1)) > 0 && events[1].revents == 0) {
      if ((events[0].revents & POLLHUP) != 0) return;  // No process is left.
      seccomp_notif request{};
      if ((events[0].revents & POLLIN) != 0 && ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request) == 0)
        answer(Call(listener, request));
    }
  }

  void watch_job() {
    constexpr int64_t kLeastRestMs = 50, kRestPerWork = 20;
    pollfd event{quit.get(), POLLIN, 0};
    for (int64_t rest_ms = kLeastRestMs; poll(&event, 1, static_cast<int>(rest_ms)) <= 0;) {
      timespec before{}, after{};
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before);
      if (limit.enforce()) return;
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after);
      const int64_t work_ms =
          (after.tv_sec - before.tv_sec) * 1000 + (after.tv_nsec - before.tv_nsec) / 1'000'000;
      rest_ms = std::max(kLeastRestMs, kRestPerWork * work_ms);
      if (const std::unique_lock idle(mutex, std::try_to_lock); idle) early_readers.tidy();
      const std::lock_guard lock(leaders_mutex);
      family.reap_orphans(leaders);
    }
  }

  const GuardOptions options;
  const ScratchFolder store;
  const Family family;
  ScratchLimit limit;
  std::vector<Descriptor> listeners;

  std::mutex mutex;  // For this group.
  Overlay overlay;
  Listings listings{overlay};
  EarlyReaders early_readers{overlay, family};
  Network network;
  ProcessCalls processes{family};
  IpcObjects ipc_objects;
  Redirects redirects;

  std::mutex leaders_mutex;
  std::set<pid_t> leaders;

  const std::chrono::steady_clock::time_point ready = std::chrono::steady_clock::now();
  Routes routes;
  std::optional<Handover> handover;
  const Descriptor quit{checked(eventfd(0, EFD_CLOEXEC))};
  std::vector<std::thread> threads;
};

JobGuard::JobGuard(const GuardOptions& options, const std::filesystem::path& scratch,
                   FastmonFiles fastmon_files)
    : state_(std::make_unique<State>(options, scratch, fastmon_files)) {
  drop_administrator_rights();
}

JobGuard::~JobGuard() {
  constexpr int kMostRounds = 2000;  // A process may hang in the kernel.
  eventfd_write(state_->quit.get(), 1);
  for (int round = 0; round < kMostRounds && state_->family.kill(); ++round)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  for (std::thread& thread : state_->threads) thread.join();
  state_->family.reap_orphans({});
}

void JobGuard::prepare() { state_->handover.emplace(); }

void JobGuard::confine() {
  constexpr int kCannotRun = 126;
  prctl(PR_SET_NAME, "job");  // It is no longer fastmon, whose files may be kept.
  switch_trackers_off();
  if (!state_->options.allow_network) use_cached_downloads();
  forbid_core_dumps();
  if (!state_->handover->send([&] { return install_filter(state_->routes); })) _exit(kCannotRun);
  detach_inherited_descriptors();
}

void JobGuard::serve(pid_t child) {
  State& state = *state_;
  try {
    state.listeners.push_back(state.handover->receive());
    check_abilities(state.listeners.back().get(), child);
  } catch (const std::system_error& error) {
    kill(child, SIGKILL);
    throw InputError("cannot guard your files from the script (" + error.code().message() +
                     "). That needs Linux 5.9 or later, with /proc, seccomp and access to a child's memory, "
                     "outside sandboxes that filter calls in the same way. --unguarded runs the script with "
                     "nothing to stop it from overwriting a checkpoint");
  }
  const std::lock_guard lock(state.leaders_mutex);
  state.leaders.insert(child);
  if (state.threads.empty()) state.threads.push_back(start_without_signals([&state] { state.watch_job(); }));
  state.threads.push_back(start_without_signals(
      [&state, listener = state.listeners.back().get()] { state.answer_calls(listener); }));
}

std::optional<std::string> JobGuard::overflow() const {
  return state_->limit.reached() ? std::optional(state_->limit.reason()) : std::nullopt;
}

void JobGuard::undo_since(std::chrono::steady_clock::time_point moment) {
  const std::lock_guard lock(state_->mutex);
  state_->overlay.undo_since(std::max(moment, state_->ready));  // What came before is the guard's own.
}

int64_t JobGuard::refusals() const { return state_->network.refusals(); }

std::vector<std::string> JobGuard::notes(bool failed) const {
  const std::lock_guard lock(state_->mutex);
  std::vector<std::string> notes;
  if (const std::vector<std::string> files = state_->overlay.changed_files(); !files.empty())
    notes.push_back("The script's changes to files were thrown away: " + some_of(files) + ".");
  if (const std::vector<std::string>& servers = state_->network.refused(); !servers.empty())
    notes.push_back("The script was kept from reaching " + some_of(servers) + "." +
                    (failed ? " " + std::string(kDownloadAdvice) : ""));
  if (const std::vector<std::string>& files = state_->early_readers.stale_files(); !files.empty()) {
    notes.push_back("The script had " + some_of(files) +
                    " open for reading before its first change there, so that reader may have missed it.");
  }
  if (state_->processes.dropped_signal())
    notes.emplace_back("The script's signals to processes other than its own were dropped.");
  if (state_->redirects.refused()) {
    notes.emplace_back(
        "The script could not enter, execute or bind a file that it had made. That needs ptrace, which this "
        "machine forbids or a debugger is using.");
  }
  return notes;
}

pid_t next_child_event(pid_t child, int* status, int options) {
  siginfo_t event{};
  const int peek = options | WEXITED | WNOHANG | WNOWAIT | __WNOTHREAD;
  if (waitid(child < 0 ? P_ALL : P_PID, child < 0 ? 0 : child, &event, peek) != 0) return -1;
  return event.si_pid == 0 || event.si_code == CLD_TRAPPED ? 0
                                                           : waitpid(event.si_pid, status, options | WNOHANG);
}

}  // namespace fastmon
