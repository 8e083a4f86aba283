#include "estimate/guard/redirect.h"

#include <elf.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

class Registers {
 public:
  explicit Registers(pid_t thread) : thread_(thread) { transfer(PTRACE_GETREGSET); }

  uint64_t stack() const { return *slots(const_cast<user_regs_struct&>(values_)).back(); }

  Arguments arguments() {
    Arguments arguments;
    for (size_t i = 0; i < arguments.size(); ++i) arguments[i] = *slots(values_)[i];
    return arguments;
  }

  void set(const Arguments& arguments, size_t first = 0) {
    for (size_t i = first; i < arguments.size(); ++i) *slots(values_)[i] = arguments[i];
    transfer(PTRACE_SETREGSET);
  }

#ifdef __x86_64__
  static constexpr size_t kFirstKept = 0;
#else
  static constexpr size_t kFirstKept = 1;  // The result takes the first argument's register.
#endif

 private:
  // The arguments, and then the stack pointer.
  static std::array<unsigned long long*, 7> slots(user_regs_struct& r) {
#ifdef __x86_64__
    return {&r.rdi, &r.rsi, &r.rdx, &r.r10, &r.r8, &r.r9, &r.rsp};
#else
    return {&r.regs[0], &r.regs[1], &r.regs[2], &r.regs[3], &r.regs[4], &r.regs[5], &r.sp};
#endif
  }

  void transfer(__ptrace_request request) {
    iovec data{&values_, sizeof values_};
    checked(ptrace(request, thread_, NT_PRSTATUS, &data));
  }

  pid_t thread_;
  user_regs_struct values_{};
};

constexpr int kAtCall = SIGTRAP | 0x80, kInterrupted = SIGTRAP | PTRACE_EVENT_STOP << 8;

// Waits for the one thread that ours traces. At any other stop it is let go, with the signal that stopped it.
bool stops_at(int expected) {
  siginfo_t stop{};
  // An exit is left for the thread's parent to collect.
  if (waitid(P_ALL, 0, &stop, WSTOPPED | WEXITED | WNOWAIT | __WALL | __WNOTHREAD) != 0) return false;
  if (stop.si_code != CLD_TRAPPED) return false;
  if (stop.si_status == expected) return true;
  ptrace(PTRACE_DETACH, stop.si_pid, 0, stop.si_status < NSIG ? stop.si_status : 0);
  return false;
}

// If a signal comes between, the call starts over once it is handled, and is redirected anew.
void follow(const Call& call, const Rewrite& rewrite) {
  constexpr int kRestart = 513;  // The kernel's ERESTARTNOINTR.
  constexpr uint64_t kRedZone = 128, kAlignment = 16;
  const JobThread thread = call.thread();
  ptrace(PTRACE_INTERRUPT, thread.id(), 0, 0);
  call.finish(-kRestart);
  if (!stops_at(kInterrupted)) return;
  checked(ptrace(PTRACE_SYSCALL, thread.id(), 0, 0));
  if (!stops_at(kAtCall)) return;

  Registers registers(thread.id());
  const Arguments original = registers.arguments();
  Arguments changed = original;
  uint64_t top = registers.stack() - kRedZone;
  rewrite(changed, [&](const void* data, size_t size) -> uint64_t {
    top = (top - size) / kAlignment * kAlignment;
    try {
      thread.write(top, data, size);
    } catch (const std::system_error&) {
      return 1;  // The stack is full, and this address fails the call.
    }
    return top;
  });
  registers.set(changed);
  checked(ptrace(PTRACE_SYSCALL, thread.id(), 0, 0));
  if (!stops_at(kAtCall)) return;  // As after an exec, which leaves nothing to restore.
  Registers(thread.id()).set(original, Registers::kFirstKept);
  ptrace(PTRACE_DETACH, thread.id(), 0, 0);
}

}  // namespace

void Redirects::start(const Call& call, Rewrite rewrite) {
  running_.remove_if([](const std::future<void>& one) {
    return one.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  running_.push_back(std::async(std::launch::async, [this, call, rewrite = std::move(rewrite)] {
    if (ptrace(PTRACE_SEIZE, call.thread().id(), 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC) == 0) {
      follow(call, rewrite);  // It throws only if the thread was killed.
      return;
    }
    if (errno != ESRCH) refused_ = true;
    call.finish(-EPERM);
  }));
}

}  // namespace fastmon::guard
