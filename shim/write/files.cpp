#include "shim/write/files.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <vector>

#include "shim/write/writer_progress.h"

namespace fastmon::shim {
namespace {

template <typename Result>
Result fail(int error, Result result) {
  errno = error;
  return result;
}

// As the kernel's protected_symlinks, which may be off, and which covers only sticky folders.
bool may_follow(const struct stat& link, const std::string& path) {
  struct stat parent {};
  if (link.st_uid == geteuid() || link.st_uid == 0) return true;
  if (stat((path.substr(0, path.rfind('/') + 1) + ".").c_str(), &parent) != 0) return false;
  return parent.st_uid == link.st_uid || (parent.st_mode & S_IWOTH) == 0;
}

// A folder above the trace folder may be one that the job would have made for files of its own.
enum class FolderRole : uint8_t { kAbove, kTraces, kInside };

mode_t mode_for(FolderRole role, const std::string& path) {
  constexpr mode_t kOthersRead = 0055;
  if (role == FolderRole::kAbove) return S_IRWXU | kOthersRead;
  struct stat parent {};
  if (role == FolderRole::kInside) stat(path.substr(0, path.rfind('/') + 1).c_str(), &parent);
  return S_IRWXU | (parent.st_mode & kOthersRead);
}

void hide_from_git(const std::string& folder) {
  OwnFile file;
  if (file.open(folder + "/.gitignore", O_WRONLY | O_CREAT | O_EXCL))
    write_all(file.descriptor(), "# fastmon made this folder.\n*\n");
}

bool make_folder(const std::string& path, FolderRole role) {
  note_progress();
  struct stat entry {};
  if (lstat(path.c_str(), &entry) != 0) {
    if (mkdir(path.c_str(), mode_for(role, path)) == 0) {
      if (role == FolderRole::kTraces) hide_from_git(path);
      return true;
    }
    if (errno != EEXIST || lstat(path.c_str(), &entry) != 0) return false;
  }
  return !S_ISLNK(entry.st_mode) || (role != FolderRole::kInside && may_follow(entry, path)) ||
         fail(ELOOP, false);
}

}  // namespace

int move_up(int descriptor) {
  constexpr rlim_t kUsualLimit = 1024;
  rlimit limit{kUsualLimit, kUsualLimit};
  getrlimit(RLIMIT_NOFILE, &limit);
  const auto high = static_cast<int>(std::min(limit.rlim_cur, kUsualLimit) * 3 / 4);
  const int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, std::max(high, STDERR_FILENO + 1));
  const int error = errno;
  close(descriptor);
  return fail(error, moved);
}

bool make_folders(const std::string& path, int own_names) {
  std::vector<size_t> name_ends;
  for (size_t begin = 0, end = 0; begin < path.size(); begin = end + 1) {
    end = std::min(path.find('/', begin), path.size());
    if (end > begin && path.compare(begin, end - begin, ".") != 0) name_ends.push_back(end);
  }
  auto names_after = std::ssize(name_ends);
  for (const size_t end : name_ends) {
    const FolderRole role = --names_after > own_names  ? FolderRole::kAbove
                            : names_after == own_names ? FolderRole::kTraces
                                                       : FolderRole::kInside;
    if (!make_folder(path.substr(0, end), role)) return false;
  }
  return true;
}

std::string name_for_user(const std::string& folder) {
  const bool taken = access(folder.c_str(), W_OK) != 0 && errno == EACCES;
  return taken ? folder + "-" + std::to_string(getuid()) : folder;
}

int open_own_file(const std::string& path, int flags) {
  note_progress();
  // Opening a named pipe would wait for its reader.
  const int opened = open(path.c_str(), (flags & ~O_TRUNC) | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0644);
  const int descriptor = opened < 0 ? -1 : move_up(opened);
  // A file system may give a new file another owner, as NFS does for root.
  if (descriptor < 0 || (flags & O_EXCL) != 0) return descriptor;
  struct stat file {
  }, folder{};
  const bool plain = fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode) && file.st_nlink == 1;
  const bool own =
      file.st_uid == geteuid() || (stat((path.substr(0, path.rfind('/') + 1) + ".").c_str(), &folder) == 0 &&
                                   folder.st_uid == file.st_uid);
  if (plain && own && ((flags & O_TRUNC) == 0 || ftruncate(descriptor, 0) == 0)) return descriptor;
  close(descriptor);
  return fail(EPERM, -1);
}

int open_for_append(const std::string& path, int flags) {
  return open_own_file(path, O_WRONLY | O_APPEND | flags);
}

bool write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    note_progress();
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0 && errno != EINTR) return false;
    text.remove_prefix(static_cast<size_t>(std::max<ssize_t>(written, 0)));
  }
  return true;
}

bool replace_file(const std::string& path, std::string_view text) {
  const std::string draft = path + ".new";
  unlink(draft.c_str());
  OwnFile file;
  if (!file.open(draft, O_WRONLY | O_CREAT | O_EXCL)) return false;
  const bool written = write_all(file.descriptor(), text);
  file.close();
  if (written && std::rename(draft.c_str(), path.c_str()) == 0) return true;
  const int error = errno;
  unlink(draft.c_str());
  return fail(error, false);
}

std::string read_file(const std::string& path, size_t most_bytes) {
  std::string text;
  const int opened = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  const int descriptor = opened < 0 ? -1 : move_up(opened);
  if (descriptor < 0) return text;
  struct stat file {};
  if (fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode)) {
    char block[4096];
    for (ssize_t got = 0; text.size() < most_bytes && (got = read(descriptor, block, sizeof block)) > 0;) {
      text.append(block, static_cast<size_t>(got));
    }
  }
  close(descriptor);
  return text;
}

bool OwnFile::open(const std::string& path, int flags) {
  close();
  path_ = path;
  flags_ = flags & ~(O_CREAT | O_EXCL | O_TRUNC);
  descriptor_ = open_own_file(path, flags);
  struct stat file {};
  if (descriptor_ >= 0 && fstat(descriptor_, &file) != 0) descriptor_ = -1;
  device_ = file.st_dev;
  inode_ = file.st_ino;
  return is_open();
}

int64_t OwnFile::names_behind(int descriptor) const {
  struct stat file {};
  const bool same = fstat(descriptor, &file) == 0 && file.st_dev == device_ && file.st_ino == inode_;
  return same ? static_cast<int64_t>(file.st_nlink) : -1;
}

int OwnFile::descriptor() {
  if (!is_open()) return fail(EBADF, -1);
  const int64_t names = names_behind(descriptor_);
  if (names >= 0) return names > 0 ? descriptor_ : fail(ENOENT, -1);
  descriptor_ = open_own_file(path_, flags_);
  if (!is_open() || names_behind(descriptor_) > 0) return descriptor_;
  ::close(descriptor_);
  return descriptor_ = fail(ENOENT, -1);
}

void OwnFile::close() {
  const int error = errno;
  if (is_open() && names_behind(descriptor_) >= 0) ::close(descriptor_);
  descriptor_ = fail(error, -1);
}

}  // namespace fastmon::shim
