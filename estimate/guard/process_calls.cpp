#include "estimate/guard/process_calls.h"

#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <csignal>

#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

constexpr uint64_t kInteger = 0xffffffff;

}  // namespace

Answer ProcessCalls::act_on(pid_t target) const {
  if (target == 0 || family_.has(target)) return Answer::allow();
  return Answer::error(access(JobThread(target).entry("").c_str(), F_OK) == 0 ? EPERM : ESRCH);
}

// A launch script that first kills the last run's leftovers goes on, as if it had.
Answer ProcessCalls::signal_one(pid_t target, int signal) {
  if (signal == 0 || family_.has(target)) return Answer::allow();
  if (access(JobThread(target).entry("").c_str(), F_OK) != 0) return Answer::error(ESRCH);
  dropped_signal_ = true;
  return Answer::result(0);
}

Answer ProcessCalls::signal_any(const Call& call) {
  const pid_t target = call.integer(0), caller = call.thread().id();
  const int signal = call.integer(1);
  if (target > 0 || signal == 0) return signal_one(target, signal);
  const pid_t group = target == 0 ? getpgid(caller) : -target;
  const int64_t sender = call.thread().field("status", "Tgid:");
  bool found = false;
  for (const pid_t pid : family_.living()) {
    if (target == -1 ? pid != sender : getpgid(pid) == group) found |= kill(pid, signal) == 0;
  }
  return found ? Answer::result(0) : signal_one(group, signal);
}

void ProcessCalls::add_routes(Routes& routes) {
  const auto add = [&](std::initializer_list<int> numbers, const auto& answer, Exemption exemption = {}) {
    for (const int number : numbers) routes.push_back({number, answer, exemption});
  };
  add({SYS_kill}, [this](const Call& call) { return signal_any(call); });
  add({SYS_tkill, SYS_rt_sigqueueinfo},
      [this](const Call& call) { return signal_one(call.integer(0), call.integer(1)); });
  add({SYS_tgkill, SYS_rt_tgsigqueueinfo},
      [this](const Call& call) { return signal_one(call.integer(0), call.integer(2)); });
  add({SYS_pidfd_send_signal}, [this](const Call& call) {
    const int64_t target = call.thread().field("fdinfo/" + std::to_string(call.integer(0)), "Pid:");
    return signal_one(static_cast<pid_t>(target), call.integer(1));
  });

  add({SYS_process_vm_writev, SYS_sched_setaffinity, SYS_sched_setscheduler, SYS_sched_setparam,
       SYS_sched_setattr, SYS_migrate_pages, SYS_move_pages},
      [this](const Call& call) { return act_on(call.integer(0)); }, {0, kInteger, 0});
  add({SYS_ptrace}, [this](const Call& call) { return act_on(call.integer(1)); });
  add({SYS_setpriority, SYS_ioprio_set}, [this](const Call& call) {
    const int one_process = call.number() == SYS_setpriority ? PRIO_PROCESS : 1;
    return call.integer(0) == one_process ? act_on(call.integer(1)) : Answer::error(EPERM);
  });

  // `ulimit -c unlimited` must seem to work, as launch scripts stop at an error.
  add({SYS_setrlimit}, [](const Call&) { return Answer::result(0); }, {0, kInteger, RLIMIT_CORE, true});
  add({SYS_prlimit64},
      [this](const Call& call) {
        if (call.integer(1) != RLIMIT_CORE) return act_on(call.integer(0));
        const rlimit none{};
        if (call.argument(3) != 0) call.thread().write(call.argument(3), &none, sizeof none);
        return Answer::result(0);
      },
      {.argument = 2});
}

void forbid_core_dumps() {
  rlimit limit{};
  getrlimit(RLIMIT_CORE, &limit);
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, 1);  // Unlike 0, this also stops dumps into a pipe.
  setrlimit(RLIMIT_CORE, &limit);
}

}  // namespace fastmon::guard
