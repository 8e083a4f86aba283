// Runs a command as in an ordinary container: not as root, and with some system calls denied.
// Usage: in_container CALL,CALL,... COMMAND...
#include <errno.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static const struct {
  const char* name;
  unsigned number;
} kCalls[] = {{"unshare", SYS_unshare}, {"mount", SYS_mount},   {"pidfd_getfd", SYS_pidfd_getfd},
              {"seccomp", SYS_seccomp}, {"ptrace", SYS_ptrace}, {"process_vm_readv", SYS_process_vm_readv}};

static int deny(unsigned number) {
  struct sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const struct sock_fprog program = {sizeof steps / sizeof *steps, steps};
  return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

int main(int count, char** words) {
  const unsigned nobody = 65534;
  if (count < 3 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) return 2;
  if (getuid() == 0 && (setgroups(0, NULL) != 0 || setgid(nobody) != 0 || setuid(nobody) != 0)) return 2;
  for (size_t i = 0; i < sizeof kCalls / sizeof *kCalls; ++i) {
    if (strstr(words[1], kCalls[i].name) != NULL && deny(kCalls[i].number) != 0) return 2;
  }
  execvp(words[2], words + 2);
  perror(words[2]);
  return 127;
}
