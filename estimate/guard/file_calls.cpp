#include "estimate/guard/file_calls.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/openat2.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "estimate/guard/file_call.h"
#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

constexpr int kNone = -1;

enum class Use : uint8_t {
  kReads,
  kOpens,
  kChanges,  // The file, so it follows a last link unless its flags say otherwise.
  kNames,    // It adds or removes the name itself.
};

// Which of a call's arguments hold what. One without a path acts on the descriptor in `folder`.
struct Layout {
  int number;
  Use use;
  Answer (*answer)(const FileCall&);
  int folder, path, flags = kNone;
  int fixed_flags = 0;
  int target_folder = kNone, target = kNone;
};

using enum Use;

constexpr Layout kLayouts[] = {
    {SYS_openat, kOpens, open_file, 0, 1, 2},
    {SYS_openat2, kOpens, open_file, 0, 1},
    {SYS_newfstatat, kReads, read_status, 0, 1, 3},
    {SYS_statx, kReads, read_status, 0, 1, 2},
    {SYS_faccessat, kReads, check_access, 0, 1},
    {SYS_faccessat2, kReads, check_access, 0, 1, 3},
    {SYS_readlinkat, kReads, read_link, 0, 1, kNone, AT_SYMLINK_NOFOLLOW},
    {SYS_execve, kReads, execute, kNone, 0},
    {SYS_execveat, kReads, look_at, 0, 1, 4},
    {SYS_chdir, kReads, look_at, kNone, 0},
    {SYS_statfs, kReads, look_at, kNone, 0},
    {SYS_inotify_add_watch, kReads, watch, kNone, 1},
    {SYS_getxattr, kReads, look_at, kNone, 0},
    {SYS_listxattr, kReads, look_at, kNone, 0},
    {SYS_lgetxattr, kReads, look_at, kNone, 0, kNone, AT_SYMLINK_NOFOLLOW},
    {SYS_llistxattr, kReads, look_at, kNone, 0, kNone, AT_SYMLINK_NOFOLLOW},
    {SYS_mkdirat, kNames, make_folder, 0, 1},
    {SYS_mknodat, kNames, make_node, 0, 1},
    {SYS_symlinkat, kNames, make_symbolic_link, 1, 2},
    {SYS_linkat, kNames, make_hard_link, 0, 1, 4, 0, 2, 3},
    {SYS_unlinkat, kNames, remove_name, 0, 1, 2},
    {SYS_renameat, kNames, rename_file, 0, 1, kNone, 0, 2, 3},
    {SYS_renameat2, kNames, rename_file, 0, 1, 4, 0, 2, 3},
    {SYS_truncate, kChanges, truncate_file, kNone, 0},
    {SYS_fchmod, kChanges, change_mode, 0, kNone},
    {SYS_fchmodat, kChanges, change_mode, 0, 1},
    {SYS_fchown, kChanges, change_owner, 0, kNone},
    {SYS_fchownat, kChanges, change_owner, 0, 1, 4},
    {SYS_utimensat, kChanges, change_times, 0, 1, 3},
    {SYS_setxattr, kChanges, change_attribute, kNone, 0},
    {SYS_removexattr, kChanges, change_attribute, kNone, 0},
    {SYS_lsetxattr, kChanges, change_attribute, kNone, 0, kNone, AT_SYMLINK_NOFOLLOW},
    {SYS_lremovexattr, kChanges, change_attribute, kNone, 0, kNone, AT_SYMLINK_NOFOLLOW},
    {SYS_fsetxattr, kChanges, change_attribute_by_descriptor, 0, kNone},
    {SYS_fremovexattr, kChanges, change_attribute_by_descriptor, 0, kNone},
#ifdef __x86_64__
    {SYS_open, kOpens, open_file, kNone, 0, 1},
    {SYS_creat, kOpens, open_file, kNone, 0, kNone, O_WRONLY | O_CREAT | O_TRUNC},
    {SYS_stat, kReads, read_status, kNone, 0},
    {SYS_lstat, kReads, read_status, kNone, 0, kNone, AT_SYMLINK_NOFOLLOW},
    {SYS_access, kReads, check_access, kNone, 0},
    {SYS_readlink, kReads, read_link, kNone, 0, kNone, AT_SYMLINK_NOFOLLOW},
    {SYS_mkdir, kNames, make_folder, kNone, 0},
    {SYS_mknod, kNames, make_node, kNone, 0},
    {SYS_symlink, kNames, make_symbolic_link, kNone, 1},
    {SYS_link, kNames, make_hard_link, kNone, 0, kNone, 0, kNone, 1},
    {SYS_unlink, kNames, remove_name, kNone, 0},
    {SYS_rmdir, kNames, remove_name, kNone, 0, kNone, AT_REMOVEDIR},
    {SYS_rename, kNames, rename_file, kNone, 0, kNone, 0, kNone, 1},
    {SYS_chmod, kChanges, change_mode, kNone, 0},
    {SYS_chown, kChanges, change_owner, kNone, 0},
    {SYS_lchown, kChanges, change_owner, kNone, 0, kNone, AT_SYMLINK_NOFOLLOW},
    {SYS_utime, kChanges, change_attribute, kNone, 0},
    {SYS_utimes, kChanges, change_attribute, kNone, 0},
    {SYS_futimesat, kChanges, change_attribute, 0, 1},
#endif
};

LastLink last_link_of(const Layout& layout, int flags) {
  if (layout.use == kNames) {
    const bool asked = layout.number == SYS_linkat && (flags & AT_SYMLINK_FOLLOW) != 0;
    return asked ? LastLink::kFollow : LastLink::kKeep;
  }
  const bool keeps = layout.use == kOpens
                         ? (flags & O_NOFOLLOW) != 0 || (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL)
                         : (flags & AT_SYMLINK_NOFOLLOW) != 0;
  return keeps ? LastLink::kFollowBeforeSlash : LastLink::kFollow;
}

FileCall outline_of(const Layout& layout, const Call& call, Overlay& overlay) {
  FileCall file{call, overlay, layout.path == kNone ? layout.folder : layout.path, layout.target};
  file.flags = layout.flags == kNone ? layout.fixed_flags : call.integer(layout.flags);
  if (layout.number == SYS_openat2) {
    const auto how = call.thread().read<open_how>(file.after_path(1));
    if ((how.resolve & RESOLVE_IN_ROOT) != 0) fail(ENOSYS);  // It gives paths another meaning.
    file.flags = static_cast<int>(how.flags);
    file.creation_mode = static_cast<mode_t>(how.mode);
  } else if (layout.use == kOpens) {
    file.creation_mode = static_cast<mode_t>(file.after_path(layout.flags == kNone ? 1 : 2));
  }
  return file;
}

Answer answer_file_call(const Layout& layout, const Call& call, Overlay& overlay, bool keeps_fastmon_files) {
  const JobThread thread = call.thread();
  const auto folder_in = [&](int index) { return index == kNone ? AT_FDCWD : call.integer(index); };
  FileCall file = outline_of(layout, call, overlay);
  const bool reads = layout.use == kReads || (layout.use == kOpens && !opens_for_writing(file.flags));
  const bool has_path = layout.path != kNone && call.argument(layout.path) != 0;
  std::string path = has_path ? thread.read_path(call.argument(layout.path)) : "";
  if (path.ends_with('/')) {
    if (layout.use == kOpens && !reads && (file.flags & O_CREAT) != 0) return Answer::error(EISDIR);
    if (layout.answer == make_folder) path.erase(std::max<size_t>(path.find_last_not_of('/') + 1, 1));
  }
  if (!path.empty()) {
    file.place = overlay.resolve(thread, folder_in(layout.folder), path, last_link_of(layout, file.flags));
  } else if (reads) {
    return Answer::allow();  // It is about a descriptor, or an error.
  } else if (layout.use != kOpens &&
             (has_path ? (file.flags & AT_EMPTY_PATH) != 0 : layout.folder != kNone)) {
    file.place =
        overlay.resolve(thread, AT_FDCWD, thread.descriptor(folder_in(layout.folder)), LastLink::kFollow);
  } else {
    return Answer::error(has_path ? ENOENT : EFAULT);
  }
  if (reads) return file.place.type == 0 ? Answer::error(ENOENT) : layout.answer(file);

  const bool has_target = layout.target != kNone;
  if (has_target) {
    const std::string target = thread.read_path(call.argument(layout.target));
    file.target = overlay.resolve(thread, folder_in(layout.target_folder), target, LastLink::kKeep);
  }
  if (keeps_fastmon_files && thread.is_fastmon()) {
    overlay.expose(file.place);
    if (has_target && file.place.layer == Place::kOpen) overlay.expose(file.target);
  }
  if (file.place.layer == Place::kOpen && (!has_target || file.target.layer == Place::kOpen))
    return file.run_on(file.place.real);
  return layout.answer(file);
}

Answer read_working_folder(const Call& call, const Overlay& overlay) {
  const std::string real = link_target(call.thread().descriptor(AT_FDCWD)), seen = overlay.seen_as(real);
  if (seen == real || real.ends_with(" (deleted)")) return Answer::allow();
  if (seen.size() >= call.argument(1)) return Answer::error(ERANGE);
  call.thread().write(call.argument(0), seen.c_str(), seen.size() + 1);
  return Answer::result(std::ssize(seen) + 1);
}

// Some requests, such as chattr's, change a file that is only open for reading.
Answer control_device(const Call& call) {
  constexpr uint32_t kSockets = 0x89;
  const auto request = static_cast<uint32_t>(call.argument(1));
  const bool only_asks = _IOC_DIR(request) == _IOC_READ || _IOC_TYPE(request) == kSockets;
  return only_asks ? Answer::allow() : Answer::error(ENOTTY);
}

// It would fill the disk before the next measurement.
Answer allocate_space(const Call& call, const Overlay& overlay, ScratchLimit& limit) {
  const std::string link = call.thread().descriptor(call.integer(0)), real = link_target(link);
  const std::string seen = overlay.seen_as(real);
  struct stat status {};
  if (seen != real && (call.integer(1) & FALLOC_FL_PUNCH_HOLE) == 0 && stat(link.c_str(), &status) == 0) {
    constexpr int64_t kBlockBytes = 512;
    limit.claim(std::max<int64_t>(static_cast<int64_t>(call.argument(3)) - status.st_blocks * kBlockBytes, 0),
                seen);
  }
  return Answer::allow();
}

}  // namespace

Answer FileCall::run_on(const std::string& real) const {
  if (place.reached == real && target.reached == target.real) return Answer::allow();
  return Answer::redirect([real, index = path_index, other = target.real, other_index = target_index](
                              Arguments& arguments, const Push& push) {
    arguments[index] = push(real.c_str(), real.size() + 1);
    if (other_index != kNone) arguments[other_index] = push(other.c_str(), other.size() + 1);
  });
}

mode_t FileCall::less_umask(uint64_t mode) const {
  return static_cast<mode_t>(mode & ALLPERMS & ~call.thread().field("status", "Umask:"));
}

void add_file_routes(Routes& routes, Overlay& overlay, ScratchLimit& limit, bool keeps_fastmon_files) {
  for (const Layout& layout : kLayouts) {
    routes.push_back({layout.number, [&layout, &overlay, keeps_fastmon_files](const Call& call) {
                        return answer_file_call(layout, call, overlay, keeps_fastmon_files);
                      }});
    // That is how the C library spells fstat.
    if (layout.number == SYS_newfstatat)
      routes.back().exemption = {layout.flags, AT_EMPTY_PATH, AT_EMPTY_PATH};
  }
  constexpr Exemption kTerminalRequests{1, _IOC_TYPEMASK << _IOC_TYPESHIFT, 'T' << _IOC_TYPESHIFT};
  routes.push_back({SYS_ioctl, control_device, kTerminalRequests});
  routes.push_back({SYS_getcwd, [&](const Call& call) { return read_working_folder(call, overlay); }});
  routes.push_back({SYS_fallocate, [&](const Call& call) { return allocate_space(call, overlay, limit); }});
}

void detach_inherited_descriptors() {
  std::vector<std::filesystem::path> links(std::filesystem::directory_iterator("/proc/self/fd"), {});
  for (const std::filesystem::path& link : links) {
    const int inherited = std::stoi(link.filename()), flags = fcntl(inherited, F_GETFL);
    if (inherited <= STDERR_FILENO || fcntl(inherited, F_GETFD) != 0 || (flags & O_ACCMODE) == O_RDONLY)
      continue;
    struct stat status {};
    Descriptor other;
    if (fstat(inherited, &status) == 0 && S_ISREG(status.st_mode))
      other = Descriptor(open(link_target(link).c_str(), flags & (O_ACCMODE | O_APPEND)));
    if (other.get() < 0) other = Descriptor(open("/dev/null", O_RDWR));
    lseek(other.get(), lseek(inherited, 0, SEEK_CUR), SEEK_SET);
    if (dup2(other.get(), inherited) < 0) close(inherited);
  }
}

}  // namespace fastmon::guard
