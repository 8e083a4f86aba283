#include "estimate/guard/filter.h"

#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

namespace fastmon::guard {
namespace {

#ifdef __x86_64__
constexpr uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#else
constexpr uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#endif

// Up to this number, a call that is neither routed nor absent acts only on the process's own memory, threads
// and descriptors. Later ones (from Linux 6.5 on) are absent, and programs fall back as on an older kernel.
constexpr uint32_t kLastKnownCall = 450;

// clang-format off
constexpr int kAbsentCalls[] = {
    // Ways to a file that name no path, or that change what paths mean.
    SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register, SYS_name_to_handle_at, SYS_open_by_handle_at,
    SYS_fanotify_init, SYS_pidfd_getfd, SYS_chroot, SYS_pivot_root, SYS_setns, SYS_unshare, SYS_mount,
    SYS_umount2, SYS_open_tree, SYS_move_mount, SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_fspick,
    442 /* mount_setattr */,
    // Objects that outlive their process, and other processes' memory.
    SYS_mq_open, SYS_mq_unlink, SYS_add_key, SYS_request_key, SYS_keyctl, SYS_bpf, 440 /* process_madvise */,
    448 /* process_mrelease */,
    // The machine's settings.
    SYS_acct, SYS_adjtimex, SYS_clock_adjtime, SYS_clock_settime, SYS_settimeofday, SYS_sethostname,
    SYS_setdomainname, SYS_init_module, SYS_finit_module, SYS_delete_module, SYS_kexec_load,
    SYS_kexec_file_load, SYS_reboot, SYS_swapon, SYS_swapoff, SYS_syslog, SYS_vhangup, SYS_quotactl,
    443 /* quotactl_fd */,
#ifdef __x86_64__
    SYS_iopl, SYS_ioperm, SYS_uselib,
#endif
};
// clang-format on

constexpr sock_filter load_word(size_t offset) {
  return {BPF_LD | BPF_W | BPF_ABS, 0, 0, static_cast<uint32_t>(offset)};
}
constexpr sock_filter keep_bits(uint64_t mask) {
  return {BPF_ALU | BPF_AND | BPF_K, 0, 0, static_cast<uint32_t>(mask)};
}
constexpr sock_filter skip_unless(uint64_t value, size_t count, uint16_t test = BPF_JEQ) {
  return {static_cast<uint16_t>(BPF_JMP | BPF_K | test), 0, static_cast<uint8_t>(count),
          static_cast<uint32_t>(value)};
}
constexpr sock_filter end_with(uint32_t action) { return {BPF_RET | BPF_K, 0, 0, action}; }

std::vector<sock_filter> steps_of(const Exemption& exemption) {
  constexpr sock_filter kRun = end_with(SECCOMP_RET_ALLOW), kAsk = end_with(SECCOMP_RET_USER_NOTIF);
  if (exemption.argument < 0) return {kAsk};
  const size_t low = offsetof(seccomp_data, args) + sizeof(uint64_t) * exemption.argument;
  return {load_word(low),
          keep_bits(exemption.mask),
          skip_unless(exemption.value, 4),
          load_word(low + sizeof(uint32_t)),
          keep_bits(exemption.mask >> 32),
          skip_unless(exemption.value >> 32, 1),
          exemption.any_other ? kAsk : kRun,
          exemption.any_other ? kRun : kAsk};
}

std::vector<sock_filter> compile(const Routes& routes) {
  constexpr sock_filter kAbsent = end_with(SECCOMP_RET_ERRNO | ENOSYS);
  // Other instruction sets number their calls differently.
  std::vector<sock_filter> program{
      load_word(offsetof(seccomp_data, arch)), {BPF_JMP | BPF_JEQ | BPF_K, 1, 0, kArchitecture}, kAbsent,
      load_word(offsetof(seccomp_data, nr)),   skip_unless(kLastKnownCall, 1, BPF_JGT),          kAbsent};
  for (const Route& route : routes) {
    const std::vector<sock_filter> steps = steps_of(route.exemption);
    program.push_back(skip_unless(route.number, steps.size()));
    program.insert(program.end(), steps.begin(), steps.end());
  }
  for (const int number : kAbsentCalls) program.insert(program.end(), {skip_unless(number, 1), kAbsent});
  program.push_back(end_with(SECCOMP_RET_ALLOW));
  return program;
}

}  // namespace

int install_filter(const Routes& routes) {
  std::vector<sock_filter> filter = compile(routes);
  const sock_fprog program{static_cast<uint16_t>(filter.size()), filter.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) return -1;
  const auto install = [&](uint64_t flags) {
    return static_cast<int>(
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER | flags, &program));
  };
  // Since Linux 5.19, a signal need not interrupt a call that is being answered.
  constexpr uint64_t kWaitKillable = 1U << 5;
  const int listener = install(kWaitKillable);
  return listener >= 0 ? listener : install(0);
}

void drop_administrator_rights() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct sets[2]{};
  if (syscall(SYS_capget, &header, sets) != 0) return;
  constexpr uint32_t kKept = ~(CAP_TO_MASK(CAP_NET_ADMIN) | CAP_TO_MASK(CAP_SYS_ADMIN));
  sets[0] = {sets[0].effective & kKept, sets[0].permitted & kKept, sets[0].inheritable & kKept};
  syscall(SYS_capset, &header, sets);
}

}  // namespace fastmon::guard
