// The file system as the job sees it: the real one, which is only read, under a layer of the job's changes.
//
// What the job makes or changes is stored in a tree that mirrors the real one. A tree in memory says which
// names are deleted, and which show a real file or folder from elsewhere, so that moving copies nothing.
// Failures throw std::system_error with the number that the kernel would give.
#pragma once

#include <sys/stat.h>

#include <chrono>
#include <map>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "estimate/guard/job_thread.h"
#include "estimate/guard/scratch_limit.h"

namespace fastmon::guard {

struct Change {
  bool deleted = false;
  bool folder = false;         // Each has a stored folder, even if it also has an origin.
  std::string origin;          // The real file, or the real folder whose entries show through. Or none.
  std::optional<mode_t> mode;  // Of a folder with an origin, whose stored one must stay open to the guard.
  std::map<std::string, Change, std::less<>> entries;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();  // When it got this name.
};

// What a path means to the job. Its folder exists, though it may not.
struct Place {
  enum Layer : uint8_t {
    kOriginal,  // It must not be changed.
    kStored,
    kOpen,     // It is not overlaid, as it is fastmon's own or ends with the job.
    kForeign,  // An open file without a name, which others may hold too.
  };

  std::string path;     // As the job sees it.
  std::string real;     // Where it is.
  std::string reached;  // Where the kernel would get with the job's own words, if anywhere.
  mode_t type = 0;      // Such as S_IFREG. 0: it does not exist.
  Layer layer = kOriginal;
  Change* change = nullptr;
  std::string link =
      {};  // The one of a job's process under /proc that the path ended in, as /dev/stdout does.

  bool is_merged_folder() const { return layer == kOriginal && change != nullptr && change->folder; }
};

// What to do with a symbolic link at the end of a path.
enum class LastLink : uint8_t { kFollow, kFollowBeforeSlash, kKeep };

struct FolderEntry {
  std::string name;
  uint64_t inode;
  uint8_t type;  // Such as DT_REG.
};

using FileId = std::pair<dev_t, ino_t>;

inline FileId id_of(const struct stat& status) { return {status.st_dev, status.st_ino}; }

struct CopiedFile {
  FileId original;
  std::string path, stored;
};

class Overlay {
 public:
  // The job may use `scratch` as it is, but does not find it in a listing. `store` is an empty folder in it.
  Overlay(std::string scratch, std::string store, const Family& family, ScratchLimit& limit);

  // In path_walk.cpp. `folder` is the thread's descriptor, or AT_FDCWD.
  Place resolve(const JobThread& thread, int folder, std::string_view path, LastLink last);
  // The job's name for a real path, such as the kernel gives for a descriptor.
  std::string seen_as(const std::string& real) const;
  // Takes the path's folders on trust, and leaves the type to examine().
  Place at(std::string_view path);

  std::string stored_path(const std::string& path) const { return path == "/" ? store_ : store_ + path; }
  std::vector<FolderEntry> list(const Place& folder) const;

  // Each returns the path on which to act. `add` gives the name of a file that the caller is about to make.
  std::string add(const Place& place);
  std::string store(const Place& place, bool with_content = true);

  // Gives the files that were copied since the last time, if the job may have had them open.
  std::vector<CopiedFile> take_copied_files() { return std::exchange(copied_, {}); }
  void note_reader(const Place& place) { read_files_.insert(std::hash<std::string>()(place.real)); }

  void make_folder(const Place& place, mode_t mode);
  void set_mode(const Place& place, mode_t mode);
  void remove(const Place& place);
  void move(const Place& from, const Place& to);
  void check_writable_folder(const Place& folder) const;

  // Lets a call act on the real file system, unless the job has changed that file. Its folders are made
  // there.
  void expose(Place& place);

  // Shows the job other content in a file, which does not count as its change.
  void substitute(const std::string& path, const std::string& content);

  // Names that were first changed since then show the real file again.
  void undo_since(std::chrono::steady_clock::time_point moment);

  // The files that the job has changed or deleted, and then those that it has added.
  std::vector<std::string> changed_files() const;

 private:
  Place enter(const Place& folder, std::string_view name);
  void examine(Place& place);
  void join_copy(Place& place, const struct stat& status);
  Place open_file(const std::string& link, const std::string& target);
  Change& track_folder(const std::string& path);
  Change& track(const Place& place);
  void undo_in(Change& folder, const std::string& path, std::chrono::steady_clock::time_point moment);
  void forget(const std::string& path);
  std::string real_folder(const std::string& path);

  const std::string scratch_, store_;
  const Family& family_;
  ScratchLimit& limit_;
  Change root_{.folder = true, .origin = "/"};
  std::map<std::string, std::string> moved_;  // The job's paths, by origin.
  std::string substituted_;
  std::unordered_set<size_t> read_files_;  // Hashes of real paths.
  std::vector<CopiedFile> copied_;

  // The copy of a file with several names has a hidden one, to which each of them is linked when it is met.
  struct SharedCopy {
    std::string stored;
    std::chrono::steady_clock::time_point time;
  };
  std::map<FileId, SharedCopy> shared_copies_;

  // Real folders that were seen lately, which saves a look at each in every path.
  std::unordered_set<std::string> known_folders_;
  std::chrono::steady_clock::time_point known_until_;
};

}  // namespace fastmon::guard
