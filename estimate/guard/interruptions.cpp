#include "estimate/guard/interruptions.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <sys/ucontext.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

// A handler that had not asked for restarts blocks signal 32 and not 33. The C library keeps both for itself
// and puts neither into a mask. So the mark stays with the handler through a fork, and when a program saves
// and restores it.
constexpr uint64_t kInterruptsMark = uint64_t{1} << 31, kReservedSignals = uint64_t{3} << 31;

// As the kernel has it.
struct SignalAction {
  uint64_t handler, flags, restorer, mask;
};

Answer make_handler_restart(const Call& call) {
  const uint64_t address = call.argument(1);
  if (address == 0) return Answer::allow();
  auto action = call.thread().read<SignalAction>(address);
  const bool has_handler = action.handler > reinterpret_cast<uint64_t>(SIG_IGN);
  if (!has_handler || (action.flags & SA_RESTART) != 0) return Answer::allow();
  action.flags |= SA_RESTART;
  action.mask = (action.mask & ~kReservedSignals) | kInterruptsMark;
  try {
    call.thread().write(address, &action, sizeof action);
    return Answer::allow();
  } catch (const std::system_error&) {  // It is a constant.
    return Answer::redirect(
        [action](Arguments& arguments, const Push& push) { arguments[1] = push(&action, sizeof action); });
  }
}

#ifdef __x86_64__

bool descriptor_blocks(const JobThread& thread, int descriptor) {
  struct stat status {};
  checked(stat(thread.descriptor(descriptor).c_str(), &status));
  return !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode) &&
         (thread.field("fdinfo/" + std::to_string(descriptor), "flags:") & O_NONBLOCK) == 0;
}

// The calls that SA_RESTART bears on; see signal(7). Those that it never restarts, as sleeps, need no help.
bool can_block(const JobThread& thread, const gregset_t& registers, Overlay& overlay) {
  const auto first = static_cast<int>(registers[REG_RDI]), second = static_cast<int>(registers[REG_RSI]);
  const auto is_pipe = [&](int folder, greg_t path) {
    return overlay.resolve(thread, folder, thread.read_path(path), LastLink::kFollow).type == S_IFIFO;
  };
  // clang-format off
  switch (registers[REG_RAX]) {
    case SYS_read: case SYS_readv: case SYS_preadv2: case SYS_write: case SYS_writev: case SYS_pwritev2:
    case SYS_accept: case SYS_accept4: case SYS_connect: case SYS_recvfrom: case SYS_recvmsg:
    case SYS_recvmmsg: case SYS_sendto: case SYS_sendmsg: case SYS_sendmmsg: case SYS_sendfile:
      return descriptor_blocks(thread, first);
    case SYS_wait4: case SYS_waitid: case SYS_splice: case SYS_tee: case SYS_vmsplice:
      return true;
    case SYS_futex:
      return (second & FUTEX_CMD_MASK) == FUTEX_WAIT || (second & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET;
    case SYS_flock: return (second & (LOCK_NB | LOCK_UN)) == 0;
    case SYS_fcntl: return second == F_SETLKW || second == F_OFD_SETLKW;
    case SYS_open: return is_pipe(AT_FDCWD, registers[REG_RDI]);
    case SYS_openat: return is_pipe(first, registers[REG_RSI]);
    default: return false;
  }
  // clang-format on
}

bool runs_marked_handler(const JobThread& thread) {
  constexpr std::string_view kLabel = "SigBlk:";
  std::ifstream lines(thread.entry("status"));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kLabel))
      return (std::strtoull(&line[kLabel.size()], nullptr, 16) & kReservedSignals) == kInterruptsMark;
  }
  return false;
}

// The kernel gives the stack pointer only once the thread has gone to sleep in its call.
uint64_t signal_frame_of(const JobThread& thread) {
  constexpr int kMostTries = 20'000, kWordsToStack = 7;
  for (int tries = 0; tries < kMostTries; ++tries) {
    std::ifstream words(thread.entry("syscall"));
    std::string number;
    words >> number;
    if (number == std::to_string(SYS_rt_sigreturn)) {
      uint64_t word = 0;
      for (int i = 0; i < kWordsToStack; ++i) words >> std::hex >> word;
      return word;
    }
    if (number != "running") break;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  fail(ESRCH);
}

void take_restart_back(const JobThread& thread, Overlay& overlay) {
  constexpr uint16_t kCallInstruction = 0x050f;
  if (!runs_marked_handler(thread)) return;
  const uint64_t address = signal_frame_of(thread) + offsetof(ucontext_t, uc_mcontext.gregs);
  gregset_t registers;
  thread.read(address, registers, sizeof registers);
  // The instruction leaves the next one's address in RCX, and a restart steps back onto it.
  const greg_t next = registers[REG_RIP] + greg_t{sizeof kCallInstruction};
  if (registers[REG_RCX] != next || thread.read<uint16_t>(registers[REG_RIP]) != kCallInstruction) return;
  if (!can_block(thread, registers, overlay)) return;
  registers[REG_RIP] = next;
  registers[REG_RAX] = -EINTR;
  thread.write(address, registers, sizeof registers);
}

#endif

}  // namespace

void add_interruption_routes(Routes& routes, [[maybe_unused]] Overlay& overlay) {
#ifdef __x86_64__
  routes.push_back({SYS_rt_sigaction, make_handler_restart, {.argument = 1}});
  routes.push_back({SYS_rt_sigreturn, [&overlay](const Call& call) {
                      try {
                        take_restart_back(call.thread(), overlay);
                      } catch (const std::exception&) {  // A return from a handler must never fail.
                      }
                      return Answer::allow();
                    }});
#else
  // Here a frame does not show a restart. Shells and PyTorch's loaders need at least this signal to be safe.
  routes.push_back({SYS_rt_sigaction, make_handler_restart, {0, UINT32_MAX, SIGCHLD, true}});
#endif
}

}  // namespace fastmon::guard
