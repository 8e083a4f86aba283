#include "estimate/guard/overlay.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>

#include <fstream>
#include <memory>
#include <tuple>

#include "estimate/guard/scratch.h"
#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

constexpr mode_t kPermissions = 07777;

bool exists(const std::string& real) {
  struct stat status {};
  return lstat(real.c_str(), &status) == 0;
}

std::vector<FolderEntry> read_folder(const std::string& real) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(real.c_str()), closedir);
  if (!folder) fail(errno);
  std::vector<FolderEntry> entries;
  while (const dirent* entry = readdir(folder.get()))
    entries.push_back({entry->d_name, entry->d_ino, entry->d_type});
  return entries;
}

// Holes stay holes, and a file system that can share the blocks copies nothing.
void copy_content(const std::string& from, int to, off_t size) {
  const Descriptor source(checked(open(from.c_str(), O_RDONLY | O_CLOEXEC)));
  if (ioctl(to, FICLONE, source.get()) == 0) return;
  for (off_t at = 0; at < size;) {
    const off_t data = lseek(source.get(), at, SEEK_DATA);
    if (data < 0 && errno == ENXIO) break;
    at = std::max(at, data);
    const off_t end = data < 0 ? size : checked(lseek(source.get(), at, SEEK_HOLE));
    checked(lseek(to, at, SEEK_SET));
    while (at < end) {
      if (checked(sendfile(to, source.get(), &at, end - at)) == 0) return;
    }
  }
  checked(ftruncate(to, size));
}

struct ChangedFiles {
  std::vector<std::string> existing, added;
};

// A file is also copied when it is only watched, or opened for an update that never comes.
bool is_plain_copy(const std::string& real, const std::string& stored) {
  struct stat one {
  }, other{};
  const auto marks = [](const struct stat& status) {
    return std::tuple(status.st_size, status.st_mode, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  };
  return lstat(real.c_str(), &one) == 0 && lstat(stored.c_str(), &other) == 0 && marks(one) == marks(other);
}

// Bytecode, empty lock files and new shared memory would only hide what the user cares about.
void collect_changes(const Overlay& overlay, const Change& folder, const std::string& path,
                     ChangedFiles& files) {
  for (const auto& [name, change] : folder.entries) {
    if (name == "__pycache__") continue;
    const std::string next = join(path, name);
    struct stat stored {};
    if (change.folder) {
      collect_changes(overlay, change, next, files);
    } else if (exists(next)) {
      if (!is_plain_copy(next, overlay.stored_path(next))) files.existing.push_back(next);
    } else if (path != "/dev/shm" && stat(overlay.stored_path(next).c_str(), &stored) == 0 &&
               stored.st_size > 0) {
      files.added.push_back(next);
    }
  }
}

}  // namespace

Overlay::Overlay(std::string scratch, std::string store, const Family& family, ScratchLimit& limit)
    : scratch_(std::move(scratch)), store_(std::move(store)), family_(family), limit_(limit) {
  track_folder(parent_of(scratch_));  // So that its listing goes through list().
}

std::vector<FolderEntry> Overlay::list(const Place& folder) const {
  std::vector<FolderEntry> entries = read_folder(folder.real);
  if (folder.change == nullptr) return entries;
  std::erase_if(entries, [&](const FolderEntry& entry) {
    return folder.change->entries.contains(entry.name) || join(folder.real, entry.name) == scratch_;
  });
  for (const auto& [name, change] : folder.change->entries) {
    const std::string real = change.origin.empty() ? stored_path(join(folder.path, name)) : change.origin;
    struct stat status {};
    if (!change.deleted && lstat(real.c_str(), &status) == 0)
      entries.push_back({name, status.st_ino, static_cast<uint8_t>(IFTODT(status.st_mode))});
  }
  return entries;
}

Change& Overlay::track_folder(const std::string& path) {
  const Place place = at(path);
  if (place.change != nullptr) {
    if (!place.change->folder) fail(ENOENT);
    return *place.change;
  }
  Change& parent = track_folder(parent_of(path));
  struct stat status {};
  checked(stat(place.real.c_str(), &status));
  const std::string stored = stored_path(path);
  checked(mkdir(stored.c_str(), S_IRWXU));
  const timespec times[] = {status.st_atim, status.st_mtim};
  utimensat(AT_FDCWD, stored.c_str(), times, 0);
  return parent.entries[name_of(path)] = {.folder = true, .origin = place.real};
}

Change& Overlay::track(const Place& place) {
  if (place.layer == Place::kForeign) fail(EACCES);
  if (place.type == S_IFDIR) return track_folder(place.path);
  Change& parent = track_folder(parent_of(place.path));
  return parent.entries.try_emplace(name_of(place.path), Change{.origin = place.real}).first->second;
}

void Overlay::check_writable_folder(const Place& folder) const {
  if (folder.change == nullptr || !folder.change->mode) {
    checked(access(folder.real.c_str(), W_OK | X_OK));
  } else if ((*folder.change->mode & S_IWUSR) == 0 && geteuid() != 0) {
    fail(EACCES);
  }
}

std::string Overlay::add(const Place& place) {
  if (place.type != 0) fail(EEXIST);
  check_writable_folder(at(parent_of(place.path)));
  Change& parent = track_folder(parent_of(place.path));
  parent.entries[name_of(place.path)] = {};
  return stored_path(place.path);
}

std::string Overlay::store(const Place& place, bool with_content) {
  constexpr int64_t kBlockBytes = 512;
  if (place.layer == Place::kStored) return place.real;
  Change& change = track(place);
  std::string stored = stored_path(place.path);
  if (change.folder) return stored;
  struct stat status {};
  checked(lstat(place.real.c_str(), &status));
  unlink(stored.c_str());  // What is left of a copy that failed.
  if (place.type == S_IFLNK) {
    checked(symlink(link_target(place.real).c_str(), stored.c_str()));
  } else if (place.type == S_IFREG) {
    if (with_content) limit_.claim(std::min(status.st_blocks * kBlockBytes, status.st_size), place.path);
    const Descriptor copy(checked(open(stored.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRWXU)));
    if (with_content) copy_content(place.real, copy.get(), status.st_size);
    checked(fchmod(copy.get(), status.st_mode & kPermissions));
    if (status.st_nlink > 1) {
      const std::string hidden =
          join(store_, ".linked-" + std::to_string(status.st_dev) + "-" + std::to_string(status.st_ino));
      if (link(stored.c_str(), hidden.c_str()) == 0) shared_copies_[id_of(status)] = {hidden, change.time};
    }
    if (status.st_nlink > 1 || read_files_.contains(std::hash<std::string>()(place.real)))
      copied_.push_back({id_of(status), place.path, stored});
  } else {
    fail(EPERM);
  }
  const timespec times[] = {status.st_atim, status.st_mtim};
  utimensat(AT_FDCWD, stored.c_str(), times, AT_SYMLINK_NOFOLLOW);
  change.origin.clear();
  return stored;
}

void Overlay::join_copy(Place& place, const struct stat& status) {
  const auto copy = shared_copies_.find(id_of(status));
  if (copy == shared_copies_.end()) return;
  Change& change = track(place);
  const std::string stored = stored_path(place.path);
  checked(link(copy->second.stored.c_str(), stored.c_str()));
  change.origin.clear();
  place = {.path = place.path, .real = stored, .type = S_IFREG, .layer = Place::kStored, .change = &change};
}

void Overlay::make_folder(const Place& place, mode_t mode) {
  const std::string stored = add(place);
  checked(mkdir(stored.c_str(), mode));
  at(place.path).change->folder = true;
  checked(chmod(stored.c_str(), mode));
}

void Overlay::set_mode(const Place& place, mode_t mode) {
  if (place.layer == Place::kOriginal && place.type == S_IFDIR) {
    track(place).mode = mode & kPermissions;
  } else {
    checked(chmod(store(place).c_str(), mode));
  }
}

// The name is gone. It must be hidden only if a real file would show through.
void Overlay::forget(const std::string& path) {
  Change& parent = track_folder(parent_of(path));
  const std::string name = name_of(path);
  if (!parent.origin.empty() && exists(join(parent.origin, name))) {
    parent.entries[name] = {.deleted = true};
  } else {
    parent.entries.erase(name);
  }
  utimensat(AT_FDCWD, stored_path(parent_of(path)).c_str(), nullptr, 0);
}

void Overlay::remove(const Place& place) {
  constexpr size_t kDots = 2;
  if (place.path == "/") fail(EBUSY);
  check_writable_folder(at(parent_of(place.path)));
  if (place.type == S_IFDIR && list(place).size() > kDots) fail(ENOTEMPTY);
  if (::remove(stored_path(place.path).c_str()) != 0 && errno != ENOENT) fail(errno);
  forget(place.path);
}

void Overlay::move(const Place& from, const Place& to) {
  constexpr size_t kDots = 2;
  if (from.path == to.path) return;
  if (from.path == "/" || is_within(to.path, from.path)) fail(EINVAL);
  if (to.type != 0 && (from.type == S_IFDIR) != (to.type == S_IFDIR))
    fail(to.type == S_IFDIR ? EISDIR : ENOTDIR);
  if (to.type == S_IFDIR && list(to).size() > kDots) fail(ENOTEMPTY);
  for (const Place* end : {&from, &to}) check_writable_folder(at(parent_of(end->path)));

  Change& source = track(from);
  Change& folder = track_folder(parent_of(to.path));
  const std::string old_stored = stored_path(from.path), new_stored = stored_path(to.path);
  if (source.folder || source.origin.empty()) {
    checked(rename(old_stored.c_str(), new_stored.c_str()));
    unlink(old_stored.c_str());  // A rename leaves two links to one file alone.
  } else {
    unlink(new_stored.c_str());
    utimensat(AT_FDCWD, parent_of(new_stored).c_str(), nullptr, 0);
  }
  for (auto& [origin, path] : moved_) {
    if (is_within(path, from.path)) path.replace(0, from.path.size(), to.path);
  }
  if (!source.origin.empty()) moved_[source.origin] = to.path;
  source.time = std::chrono::steady_clock::now();
  folder.entries[name_of(to.path)] = std::move(source);
  forget(from.path);
}

std::string Overlay::real_folder(const std::string& path) {
  const Place place = at(path);
  if (place.layer != Place::kStored) return place.real;
  if (place.change == nullptr || !place.change->folder) fail(ENOENT);
  std::string real = join(real_folder(parent_of(path)), name_of(path));
  struct stat status {};
  checked(stat(place.real.c_str(), &status));
  if (mkdir(real.c_str(), status.st_mode & kPermissions) != 0 && errno != EEXIST) fail(errno);
  // The job had deleted whatever was there, before it made its own folder.
  for (const FolderEntry& entry : read_folder(real)) {
    if (entry.name != "." && entry.name != "..") place.change->entries.try_emplace(entry.name, Change{true});
  }
  return place.change->origin = real;
}

void Overlay::expose(Place& place) {
  if (place.layer == Place::kOpen || place.layer == Place::kForeign) return;
  if (place.type == 0) {
    const std::string parent = parent_of(place.path), name = name_of(place.path);
    place.real = join(real_folder(parent), name);
    if (Change* folder = at(parent).change) folder->entries.erase(name);
  } else if (place.change != nullptr) {
    return;
  }
  place.layer = Place::kOpen;
}

void Overlay::substitute(const std::string& path, const std::string& content) {
  track_folder(parent_of(path)).entries[name_of(path)] = {};
  std::ofstream(stored_path(path)) << content;
  substituted_ = path;
}

void Overlay::undo_in(Change& folder, const std::string& path, std::chrono::steady_clock::time_point moment) {
  for (auto entry = folder.entries.begin(); entry != folder.entries.end();) {
    const std::string next = join(path, entry->first);
    if (entry->second.time < moment) {
      undo_in((entry++)->second, next, moment);
      continue;
    }
    remove_tree(stored_path(next));
    std::erase_if(moved_, [&](const auto& move) { return is_within(move.second, next); });
    entry = folder.entries.erase(entry);
  }
}

void Overlay::undo_since(std::chrono::steady_clock::time_point moment) {
  undo_in(root_, "/", moment);
  std::erase_if(shared_copies_, [&](const auto& copy) {
    return copy.second.time >= moment && unlink(copy.second.stored.c_str()) == 0;
  });
}

std::vector<std::string> Overlay::changed_files() const {
  ChangedFiles files;
  collect_changes(*this, root_, "/", files);
  std::erase(files.existing, substituted_);
  files.existing.insert(files.existing.end(), files.added.begin(), files.added.end());
  return files.existing;
}

}  // namespace fastmon::guard
