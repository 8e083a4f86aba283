// The calls that make, change or remove a file. The guard carries them out on the overlay's stored files.
#include <fcntl.h>
#include <sys/sysmacros.h>

#include <cstdio>

#include "estimate/guard/file_call.h"
#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

struct stat status_of(const Place& place) {
  struct stat status {};
  checked(place.type == S_IFLNK ? lstat(place.real.c_str(), &status) : stat(place.real.c_str(), &status));
  return status;
}

// Terminals, and such as /dev/null and /dev/urandom, keep nothing.
bool is_harmless_device(const Place& place) {
  constexpr unsigned kMemory = 1, kTerminal = 5, kFirstPseudoTerminal = 136, kLastPseudoTerminal = 143;
  constexpr unsigned kNull = 3, kZero = 5, kFull = 7, kUrandom = 9, kConsole = 1;
  if (place.type != S_IFCHR) return false;
  const dev_t device = status_of(place).st_rdev;
  const unsigned kind = major(device), unit = minor(device);
  if (kind == kMemory) return unit == kNull || unit == kZero || (unit >= kFull && unit <= kUrandom);
  return (kind == kTerminal && unit != kConsole) ||
         (kind >= kFirstPseudoTerminal && kind <= kLastPseudoTerminal);
}

// As by /dev/stdout. The job can hold a real file open for writing only as one of its standard streams.
bool is_inherited_stream(const Place& place) {
  struct stat link {};
  return place.layer != Place::kStored && lstat(place.link.c_str(), &link) == 0 &&
         (link.st_mode & S_IWUSR) != 0 && parent_of(place.link).ends_with("/fd");
}

Answer open_for_job(const FileCall& file, const std::string& real, bool is_new) {
  // The scratch folder's file system may lack O_DIRECT.
  const int flags = (file.flags & ~(is_new ? O_DIRECT : O_DIRECT | O_CREAT)) | O_CLOEXEC | O_NOCTTY;
  const mode_t mode = is_new ? file.less_umask(file.creation_mode) : 0;
  const Descriptor opened(checked(open(real.c_str(), flags, mode)));
  if (is_new) fchmod(opened.get(), mode);  // Our own umask has no say.
  return Answer::result(file.call.give(opened.get(), (file.flags & O_CLOEXEC) != 0));
}

void check_owner(const Place& place) {
  if (place.layer == Place::kOriginal && geteuid() != 0 && status_of(place).st_uid != geteuid()) fail(EPERM);
}

// Devices, sockets and pipes have no copy, and go without the change.
bool takes_no_changes(const Place& place) {
  if (place.type == 0) fail(ENOENT);
  return place.layer != Place::kStored && place.type != S_IFREG && place.type != S_IFDIR &&
         place.type != S_IFLNK;
}

}  // namespace

bool opens_for_writing(int flags) {
  return (flags & O_PATH) == 0 && (flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != 0;
}

Answer open_file(const FileCall& file) {
  const Place& place = file.place;
  const int flags = file.flags;
  Overlay& overlay = file.overlay;
  if (place.type == 0 && (flags & (O_CREAT | O_PATH)) != O_CREAT) return Answer::error(ENOENT);
  if (place.type == S_IFREG && (flags & O_ACCMODE) == O_RDONLY) overlay.note_reader(place);
  if (!opens_for_writing(flags)) {
    // Seccomp passes no O_PATH descriptor, and opening what is no plain file may block.
    const bool plain = place.type == S_IFREG || place.type == S_IFDIR;
    if (place.reached == place.real || !plain || (flags & O_PATH) != 0) return file.run_on(place.real);
    return open_for_job(file, place.real, false);
  }
  if (place.layer == Place::kOpen) return file.run_on(place.real);
  if (place.type == 0) return open_for_job(file, overlay.add(place), true);
  if ((flags & O_CREAT) != 0 && (flags & O_EXCL) != 0) return Answer::error(EEXIST);
  if ((flags & O_TMPFILE) == O_TMPFILE) {
    if (place.type != S_IFDIR) return Answer::error(ENOTDIR);
    overlay.check_writable_folder(place);
    return open_for_job(file, overlay.store(place), true);
  }
  if (place.type == S_IFDIR) return Answer::error(EISDIR);
  if (place.type == S_IFLNK) return Answer::error(ELOOP);
  const bool is_stream = is_inherited_stream(place);
  if (is_stream && place.type == S_IFREG) {  // What the file held before the job stays.
    const Descriptor again(checked(open(place.link.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC)));
    return Answer::result(file.call.give(again.get(), (flags & O_CLOEXEC) != 0));
  }
  if (place.type != S_IFREG) {
    const bool harmless = place.layer == Place::kStored || is_stream || is_harmless_device(place);
    return harmless ? file.run_on(place.real) : Answer::error(EACCES);
  }
  if ((flags & (O_ACCMODE | O_TRUNC)) == 0) return open_for_job(file, place.real, false);
  checked(access(place.real.c_str(), W_OK));
  return open_for_job(file, overlay.store(place, (flags & O_TRUNC) == 0), false);
}

Answer make_folder(const FileCall& file) {
  file.overlay.make_folder(file.place, file.less_umask(file.after_path(1)));
  return Answer::result(0);
}

Answer make_node(const FileCall& file) {
  const auto type = static_cast<mode_t>(file.after_path(1) & S_IFMT);
  if (type == S_IFCHR || type == S_IFBLK) return Answer::error(EPERM);
  const mode_t mode = file.less_umask(file.after_path(1));
  const std::string stored = file.overlay.add(file.place);
  checked(mknod(stored.c_str(), type | mode, 0));
  return Answer::result(checked(chmod(stored.c_str(), mode)));
}

Answer make_symbolic_link(const FileCall& file) {
  const std::string text = file.call.thread().read_path(file.call.argument(0));
  return Answer::result(checked(symlink(text.c_str(), file.overlay.add(file.place).c_str())));
}

Answer make_hard_link(const FileCall& file) {
  const Place& source = file.place;
  if (source.type == 0) return Answer::error(ENOENT);
  if (source.type == S_IFDIR) return Answer::error(EPERM);
  if (file.target.type != 0) return Answer::error(EEXIST);
  // A file from O_TMPFILE gets its first name so.
  const bool nameless = source.layer == Place::kOpen && !source.link.empty();
  if (file.target.layer == Place::kOpen || (source.layer == Place::kOpen && !nameless))
    return Answer::error(EXDEV);
  const std::string stored = nameless ? source.real : file.overlay.store(source);
  const std::string added = file.overlay.add(file.target);
  return Answer::result(
      checked(linkat(AT_FDCWD, stored.c_str(), AT_FDCWD, added.c_str(), nameless ? AT_SYMLINK_FOLLOW : 0)));
}

Answer remove_name(const FileCall& file) {
  if (file.place.type == 0) return Answer::error(ENOENT);
  const bool folder = file.place.type == S_IFDIR;
  if (folder != ((file.flags & AT_REMOVEDIR) != 0)) return Answer::error(folder ? EISDIR : ENOTDIR);
  file.overlay.remove(file.place);
  return Answer::result(0);
}

Answer rename_file(const FileCall& file) {
  if (file.place.type == 0) return Answer::error(ENOENT);
  if (file.place.layer == Place::kOpen || file.target.layer == Place::kOpen) return Answer::error(EXDEV);
  if ((file.flags & ~RENAME_NOREPLACE) != 0) return Answer::error(EINVAL);  // As on NFS.
  if (file.flags != 0 && file.target.type != 0) return Answer::error(EEXIST);
  file.overlay.move(file.place, file.target);
  return Answer::result(0);
}

Answer truncate_file(const FileCall& file) {
  if (takes_no_changes(file.place)) return Answer::error(EINVAL);
  const auto length = static_cast<off_t>(file.after_path(1));
  checked(access(file.place.real.c_str(), W_OK));
  return Answer::result(checked(truncate(file.overlay.store(file.place, length != 0).c_str(), length)));
}

Answer change_mode(const FileCall& file) {
  if (takes_no_changes(file.place)) return Answer::result(0);
  if (file.place.type == S_IFLNK)
    return Answer::error(EOPNOTSUPP);  // chmod would follow it, out of the store.
  check_owner(file.place);
  file.overlay.set_mode(file.place, static_cast<mode_t>(file.after_path(1)));
  return Answer::result(0);
}

Answer change_owner(const FileCall& file) {
  if (takes_no_changes(file.place)) return Answer::result(0);
  check_owner(file.place);
  return Answer::result(
      checked(lchown(file.overlay.store(file.place).c_str(), static_cast<uid_t>(file.after_path(1)),
                     static_cast<gid_t>(file.after_path(2)))));
}

Answer change_times(const FileCall& file) {
  if (takes_no_changes(file.place)) return Answer::result(0);
  timespec times[2] = {{0, UTIME_NOW}, {0, UTIME_NOW}};
  if (file.after_path(1) != 0) file.call.thread().read(file.after_path(1), times, sizeof times);
  if (access(file.place.real.c_str(), W_OK) != 0) check_owner(file.place);
  return Answer::result(
      checked(utimensat(AT_FDCWD, file.overlay.store(file.place).c_str(), times, AT_SYMLINK_NOFOLLOW)));
}

Answer change_attribute(const FileCall& file) {
  if (takes_no_changes(file.place)) return Answer::result(0);
  return file.run_on(file.overlay.store(file.place));
}

Answer change_attribute_by_descriptor(const FileCall& file) {
  const bool is_stored = file.place.layer == Place::kStored && file.place.reached == file.place.real;
  return is_stored ? Answer::allow() : Answer::error(EOPNOTSUPP);
}

}  // namespace fastmon::guard
