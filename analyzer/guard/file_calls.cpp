#include "analyzer/guard/file_calls.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <system_error>
#include <vector>

#include "analyzer/guard/job_thread.h"

namespace fastmon {
namespace {

constexpr int kNone = -1;

// Which of a call's arguments hold what.
struct CallLayout {
  int number;
  FileCall::Kind kind;
  int folder, path, flags = kNone;
  int target_folder = kNone, target = kNone;
  int result = kNone;
  int fixed_flags = 0;
};

constexpr CallLayout kCalls[] = {
    {SYS_openat, FileCall::kOpen, 0, 1, 2},
    {SYS_openat2, FileCall::kOpen, 0, 1, 2},
    {SYS_newfstatat, FileCall::kStat, 0, 1, 3, kNone, kNone, 2},
    {SYS_statx, FileCall::kStat, 0, 1, 2, kNone, kNone, 4},
    {SYS_truncate, FileCall::kTruncate, kNone, 0},
    {SYS_unlinkat, FileCall::kUnlink, 0, 1, 2},
    {SYS_mkdirat, FileCall::kMkdir, 0, 1},
    {SYS_symlinkat, FileCall::kLink, 1, 2},
    {SYS_linkat, FileCall::kLink, 2, 3},
    {SYS_renameat, FileCall::kRename, 0, 1, kNone, 2, 3},
    {SYS_renameat2, FileCall::kRename, 0, 1, 4, 2, 3},
#ifdef __x86_64__
    {SYS_open, FileCall::kOpen, kNone, 0, 1},
    {SYS_creat, FileCall::kOpen, kNone, 0, kNone, kNone, kNone, kNone, O_WRONLY | O_CREAT | O_TRUNC},
    {SYS_stat, FileCall::kStat, kNone, 0, kNone, kNone, kNone, 1},
    {SYS_lstat, FileCall::kStat, kNone, 0, kNone, kNone, kNone, 1, AT_SYMLINK_NOFOLLOW},
    {SYS_unlink, FileCall::kUnlink, kNone, 0},
    {SYS_rmdir, FileCall::kRmdir, kNone, 0},
    {SYS_mkdir, FileCall::kMkdir, kNone, 0},
    {SYS_symlink, FileCall::kLink, kNone, 1},
    {SYS_link, FileCall::kLink, kNone, 1},
    {SYS_rename, FileCall::kRename, kNone, 0, kNone, kNone, 1},
#endif
};

#ifdef __x86_64__
constexpr uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#else
constexpr uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#endif

std::vector<sock_filter> file_filter() {
  constexpr uint32_t kAbsent = SECCOMP_RET_ERRNO | ENOSYS, kFirstX32Call = 0x40000000;
  std::vector<sock_filter> program;
  const auto load = [&](uint32_t offset) { program.push_back({BPF_LD | BPF_W | BPF_ABS, 0, 0, offset}); };
  const auto give = [&](uint32_t action) { program.push_back({BPF_RET | BPF_K, 0, 0, action}); };
  const auto give_if = [&](uint16_t test, uint32_t value, uint32_t action) {
    program.push_back({static_cast<uint16_t>(BPF_JMP | BPF_K | test), 0, 1, value});
    give(action);
  };
  load(offsetof(seccomp_data, arch));  // Other instruction sets number their calls differently.
  program.push_back({BPF_JMP | BPF_JEQ | BPF_K, 1, 0, kArchitecture});
  give(kAbsent);
  load(offsetof(seccomp_data, nr));
  give_if(BPF_JGE, kFirstX32Call, kAbsent);
  give_if(BPF_JEQ, SYS_io_uring_setup, kAbsent);  // A ring opens and deletes files without a call.
  for (const CallLayout& call : kCalls) give_if(BPF_JEQ, call.number, SECCOMP_RET_USER_NOTIF);
  give(SECCOMP_RET_ALLOW);
  return program;
}

const CallLayout& layout_of(const seccomp_notif& request) {
  return *std::ranges::find(kCalls, request.data.nr, &CallLayout::number);
}

bool follows_last_link(const FileCall& call) {
  if (call.kind == FileCall::kStat) return (call.flags & AT_SYMLINK_NOFOLLOW) == 0;
  if (call.kind != FileCall::kOpen) return call.kind == FileCall::kTruncate;
  return (call.flags & O_NOFOLLOW) == 0 && (call.flags & (O_CREAT | O_EXCL)) != (O_CREAT | O_EXCL);
}

bool only_reads(const FileCall& call) {
  return call.kind == FileCall::kStat || (call.kind == FileCall::kOpen && !opens_for_writing(call.flags));
}

// All but the paths, which cost more.
FileCall outline_of(const seccomp_notif& request) {
  const CallLayout& layout = layout_of(request);
  const auto& arguments = request.data.args;
  FileCall call{.kind = layout.kind, .thread = static_cast<pid_t>(request.pid)};
  call.flags = layout.flags == kNone ? layout.fixed_flags : static_cast<int>(arguments[layout.flags]);
  if (layout.number == SYS_openat2) {  // Its flags begin a structure.
    JobThread(call.thread).read(arguments[layout.flags], &call.flags, sizeof call.flags);
  }
  if (call.kind == FileCall::kUnlink && (call.flags & AT_REMOVEDIR) != 0) call.kind = FileCall::kRmdir;
  if (call.kind == FileCall::kTruncate) call.length = static_cast<off_t>(arguments[1]);
  return call;
}

void add_paths(const seccomp_notif& request, FileCall& call) {
  const CallLayout& layout = layout_of(request);
  const JobThread thread(call.thread);
  const auto path_at = [&](int folder, int path) {
    std::string given = thread.read_path(request.data.args[path]);
    if (given.starts_with(kGuardMessages)) return given;
    const int descriptor = folder == kNone ? AT_FDCWD : static_cast<int>(request.data.args[folder]);
    return thread.resolve(descriptor, given, follows_last_link(call));
  };
  call.path = path_at(layout.folder, layout.path);
  if (layout.target != kNone) call.target = path_at(layout.target_folder, layout.target);
}

int64_t open_copy(int listener, const seccomp_notif& request, const FileCall& call, const std::string& copy) {
  const int own = open(copy.c_str(), (call.flags & ~(O_CREAT | O_EXCL | O_DIRECT)) | O_CLOEXEC);
  if (own < 0) return -errno;
  seccomp_notif_addfd gift{.id = request.id,
                           .srcfd = static_cast<uint32_t>(own),
                           .newfd_flags = static_cast<uint32_t>(call.flags & O_CLOEXEC)};
  const int given = ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &gift);
  const int error = errno;
  close(own);
  return given < 0 ? -error : given;
}

int64_t stat_copy(const seccomp_notif& request, const FileCall& call, const std::string& copy) {
  const auto reply = [&](int failed, const auto& status) -> int64_t {
    if (failed != 0) return -errno;
    JobThread(call.thread).write(request.data.args[layout_of(request).result], &status, sizeof status);
    return 0;
  };
  struct stat plain {};
  struct statx extended {};
  if (request.data.nr != SYS_statx) return reply(stat(copy.c_str(), &plain), plain);
  return reply(statx(AT_FDCWD, copy.c_str(), 0, STATX_ALL, &extended), extended);
}

int64_t use_copy(int listener, const seccomp_notif& request, const FileCall& call, const std::string& copy) {
  if (call.kind == FileCall::kOpen) return open_copy(listener, request, call, copy);
  if (call.kind == FileCall::kStat) return stat_copy(request, call, copy);
  return truncate(copy.c_str(), call.length) == 0 ? 0 : -errno;
}

}  // namespace

bool opens_for_writing(int flags) {
  return (flags & O_PATH) == 0 && (flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != 0;
}

int install_file_filter() {
  std::vector<sock_filter> filter = file_filter();
  const sock_fprog program{static_cast<uint16_t>(filter.size()), filter.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) return -1;
  const auto install = [&](uint64_t flags) {
    return static_cast<int>(
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER | flags, &program));
  };
  // Since Linux 5.19, a signal need not interrupt a call that is being answered.
  constexpr uint64_t kWaitKillable = 1U << 5;
  int listener = install(kWaitKillable);
  if (listener < 0) listener = install(0);
  // Since Linux 6.6, the two threads can take turns on one processor, which is several times as fast.
  constexpr uint64_t kSetFlags = SECCOMP_IOW(4, __u64), kSynchronousWakeUp = 1;
  if (listener >= 0) ioctl(listener, kSetFlags, kSynchronousWakeUp);
  return listener;
}

void answer_file_call(int listener, bool with_reads,
                      const std::function<CallAnswer(const FileCall&)>& decide) {
  seccomp_notif request{};
  if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request) != 0) return;  // Its thread was killed.
  FileCall call{.flags = O_WRONLY};
  CallAnswer answer;
  int64_t result = 0;
  try {
    call = outline_of(request);
    if (with_reads || !only_reads(call)) {
      add_paths(request, call);
      answer = decide(call);
    }
    result =
        answer.kind == CallAnswer::kUseCopy ? use_copy(listener, request, call, answer.copy) : -answer.error;
  } catch (const std::system_error& error) {  // A change that cannot be judged is not made.
    answer.kind = only_reads(call) ? CallAnswer::kAllow : CallAnswer::kReturn;
    result = -error.code().value();
  } catch (const std::exception&) {
    answer.kind = CallAnswer::kReturn;
    result = -EIO;
  }
  if (answer.kind == CallAnswer::kHold) return;
  seccomp_notif_resp response{.id = request.id};
  if (answer.kind == CallAnswer::kAllow) {
    response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
  } else if (result < 0) {
    response.error = static_cast<int32_t>(result);
  } else {
    response.val = result;
  }
  ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
}

}  // namespace fastmon
