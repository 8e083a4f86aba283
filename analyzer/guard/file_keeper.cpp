#include "analyzer/guard/file_keeper.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "analyzer/guard/job_thread.h"

namespace fastmon {
namespace {

namespace fs = std::filesystem;

constexpr off_t kLargestCopy = off_t{1} << 30;

CallAnswer returns(int error) { return {CallAnswer::kReturn, error}; }

// Its mode is 0 if there is no such file.
struct stat status_of(const std::string& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0 && errno != ENOENT) {
    throw std::system_error(errno, std::generic_category());
  }
  return status;
}

bool is_on_disk(const std::string& path) { return status_of(path).st_mode != 0; }

// As when the user sends the output to a file, and the job opens /dev/stdout.
bool is_our_output(const struct stat& file) {
  return std::ranges::any_of(std::array{STDOUT_FILENO, STDERR_FILENO}, [&](int descriptor) {
    struct stat output {};
    return fstat(descriptor, &output) == 0 && output.st_dev == file.st_dev && output.st_ino == file.st_ino;
  });
}

void copy_contents(const std::string& from, const std::string& to) {
  fs::copy_file(from, to, fs::copy_options::overwrite_existing);
}

std::string as_shown(const std::string& path) {
  std::error_code error;
  const std::string here = fs::current_path(error);
  return path.size() > here.size() && !error && is_within(path, here) ? path.substr(here.size() + 1) : path;
}

std::vector<std::string> as_shown(const std::set<std::string>& paths) {
  std::vector<std::string> shown;
  shown.reserve(paths.size());
  for (const std::string& path : paths) shown.push_back(as_shown(path));
  return shown;
}

}  // namespace

FileKeeper::FileKeeper(GuardOptions options)
    : options_(std::move(options)),
      places_(options_.command, options_.scratch),
      copies_folder_(fs::absolute(options_.scratch) / "copies-XXXXXX") {
  if (mkdtemp(copies_folder_.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "cannot make a folder in " + options_.scratch);
}

CallAnswer FileKeeper::answer(const FileCall& call) {
  if (call.path.starts_with(kGuardMessages)) return hear(call);
  switch (call.kind) {
    case FileCall::kOpen:
      return opens_for_writing(call.flags) ? write(call) : read(call);
    case FileCall::kStat:
      return read(call);
    case FileCall::kTruncate:
      return write(call);
    case FileCall::kMkdir:
    case FileCall::kLink:
      return make(call);
    case FileCall::kUnlink:
    case FileCall::kRmdir:
      return remove(call);
    case FileCall::kRename:
      return rename(call);
  }
  return returns(ENOSYS);
}

bool FileKeeper::exists_for_job(const std::string& path) const {
  return copies_.contains(path) || (!deleted_.contains(path) && is_on_disk(path));
}

bool FileKeeper::is_kept(const std::string& path) const {
  const mode_t mode = status_of(path).st_mode;
  if (mode == 0 || S_ISSOCK(mode) || S_ISFIFO(mode) || made_.contains(path)) return false;
  const FilePlace place = places_.of(path);
  return place == FilePlace::kUser || (place == FilePlace::kTemporary && is_named_like_checkpoint(path));
}

// Whether the job's changes to the path stay off the disk.
bool FileKeeper::is_hidden(const std::string& path) const {
  return copies_.contains(path) || deleted_.contains(path) || is_kept(path);
}

void FileKeeper::note_made(const std::string& path, bool discard) {
  if (places_.of(path) != FilePlace::kCache) made_[path] |= discard;
}

void FileKeeper::pretend_to_delete(const std::string& path) {
  if (is_kept(path)) kept_.insert(path);
  copies_.erase(path);
  if (is_on_disk(path)) deleted_.insert(path);
}

const std::string& FileKeeper::new_copy(const std::string& path) {
  const std::string copy = copies_folder_ + "/" + std::to_string(copies_made_++);
  if (!std::ofstream(copy)) throw std::system_error(errno, std::generic_category());
  if (is_kept(path)) kept_.insert(path);
  deleted_.erase(path);
  return copies_[path] = copy;
}

CallAnswer FileKeeper::read(const FileCall& call) const {
  if (deleted_.contains(call.path)) return returns(ENOENT);
  const auto copy = copies_.find(call.path);
  const bool names_only = call.kind == FileCall::kOpen && (call.flags & O_PATH) != 0;
  return copy == copies_.end() || names_only ? CallAnswer{}
                                             : CallAnswer{CallAnswer::kUseCopy, 0, copy->second};
}

CallAnswer FileKeeper::write(const FileCall& call) {
  const bool exists = exists_for_job(call.path), creates = (call.flags & O_CREAT) != 0;
  if (!exists && !creates) return returns(ENOENT);
  if (exists && creates && (call.flags & O_EXCL) != 0) return returns(EEXIST);
  const Save save = !exists || (call.flags & O_TRUNC) != 0 ? save_by_name(call, call.path) : Save::kNone;
  if (save == Save::kStop) return {CallAnswer::kHold};
  if (copies_.contains(call.path)) return read(call);
  if (deleted_.contains(call.path)) return {CallAnswer::kUseCopy, 0, new_copy(call.path)};

  const struct stat file = status_of(call.path);
  if (file.st_mode == 0 || made_.contains(call.path)) {
    // SQLite would later apply a leftover NAME-wal or NAME-journal to the real NAME.
    const bool journal = copies_.contains(call.path.substr(0, call.path.rfind('-')));
    const bool tensorboard =
        call.path.find("/events.out.tfevents.") != std::string::npos;  // It has no switch.
    note_made(call.path, save == Save::kDiscard || journal || tensorboard);
  }
  if (!S_ISREG(file.st_mode) || is_our_output(file)) return {};
  const bool has_other_names =
      file.st_nlink > 1 && !is_within(call.path, "/dev/shm");  // sem_open links there.
  return is_kept(call.path) || has_other_names ? write_to_copy(call) : CallAnswer{};
}

CallAnswer FileKeeper::write_to_copy(const FileCall& call) {
  if (access(call.path.c_str(), W_OK) != 0) return returns(errno);
  const bool emptied = (call.flags & O_TRUNC) != 0, too_large = status_of(call.path).st_size > kLargestCopy;
  if (too_large && !emptied && (call.flags & O_ACCMODE) == O_RDWR) {
    refused_.insert(call.path);
    return returns(EACCES);
  }
  const std::string& copy = new_copy(call.path);
  if (!emptied && !too_large) copy_contents(call.path, copy);
  return {CallAnswer::kUseCopy, 0, copy};
}

CallAnswer FileKeeper::make(const FileCall& call) {
  if (exists_for_job(call.path)) return returns(EEXIST);
  if (deleted_.erase(call.path) != 0) return returns(0);
  note_made(call.path, saving_.contains(call.thread));
  return {};
}

CallAnswer FileKeeper::remove(const FileCall& call) {
  if (deleted_.contains(call.path)) return returns(ENOENT);
  const auto inside = deleted_.lower_bound(call.path + "/");
  const bool holds_deleted = inside != deleted_.end() && is_within(*inside, call.path);
  if (!is_hidden(call.path) && !holds_deleted) return {};
  const bool folder = !copies_.contains(call.path) && S_ISDIR(status_of(call.path).st_mode);
  if (folder != (call.kind == FileCall::kRmdir)) return returns(folder ? EISDIR : ENOTDIR);
  if (folder) {
    for (const fs::directory_entry& entry : fs::directory_iterator(call.path)) {
      if (!deleted_.contains(entry.path())) return returns(ENOTEMPTY);
    }
  }
  pretend_to_delete(call.path);
  return returns(0);
}

CallAnswer FileKeeper::rename(const FileCall& call) {
  if (!exists_for_job(call.path)) return returns(ENOENT);
  if ((call.flags & RENAME_NOREPLACE) != 0 && exists_for_job(call.target)) return returns(EEXIST);
  if (call.path == call.target) return returns(0);
  // A file that got its contents under another name is only now seen to be a checkpoint.
  const bool fresh = !is_hidden(call.path) && !(made_.contains(call.path) && made_[call.path]);
  const Save save = fresh ? save_by_name(call, call.target) : Save::kNone;
  if (save != Save::kNone && made_.contains(call.path)) made_[call.path] = true;
  if (save == Save::kStop) return {CallAnswer::kHold};
  if (is_hidden(call.path) || is_hidden(call.target)) return pretend_to_rename(call);

  // The old names stay the job's too, as the call may yet fail.
  std::vector<std::pair<std::string, bool>> moved{{call.target, save == Save::kDiscard}};
  for (auto old = made_.lower_bound(call.path); old != made_.end() && old->first.starts_with(call.path);
       ++old) {
    if (!is_within(old->first, call.path)) continue;
    moved.emplace_back(call.target + old->first.substr(call.path.size()), old->second);
  }
  for (const auto& [path, discard] : moved) note_made(path, discard);
  return {};
}

CallAnswer FileKeeper::pretend_to_rename(const FileCall& call) {
  if ((call.flags & RENAME_EXCHANGE) != 0) return returns(EINVAL);  // As on file systems that lack it.
  const auto copy = copies_.find(call.path);
  const std::string contents = copy != copies_.end() ? copy->second : call.path;
  const struct stat source = status_of(contents);
  if (S_ISREG(source.st_mode)) {
    const std::string& target = new_copy(call.target);
    const bool movable = copy != copies_.end() || (!is_kept(call.path) && source.st_nlink == 1);
    const bool moved = movable && std::rename(contents.c_str(), target.c_str()) == 0;
    if (!moved && source.st_size <= kLargestCopy) copy_contents(contents, target);
  } else if (is_kept(call.target)) {
    kept_.insert(call.target);
    deleted_.erase(call.target);
  }
  if (!is_kept(call.path)) unlink(call.path.c_str());
  pretend_to_delete(call.path);
  return returns(0);
}

// "begin" and a path asks whether a save may go there, and ECANCELED says that it will be discarded. "end"
// follows such a save.
CallAnswer FileKeeper::hear(const FileCall& call) {
  constexpr std::string_view kBegin = "begin/";
  const std::string message = call.path.substr(kGuardMessages.size());
  saving_.erase(call.thread);
  if (!message.starts_with(kBegin)) return returns(ENOENT);
  std::string path = message.substr(kBegin.size());
  if (path.starts_with('/')) path = JobThread(call.thread).resolve(AT_FDCWD, path, true);
  const Save save = begin_save(path);
  if (save == Save::kNone) return returns(ENOENT);
  // The script may have opened the file itself.
  if (made_.contains(path) && S_ISREG(status_of(path).st_mode)) made_[path] = true;
  saving_.insert(call.thread);
  return save == Save::kStop ? CallAnswer{CallAnswer::kHold} : returns(ECANCELED);
}

FileKeeper::Save FileKeeper::begin_save(const std::string& path) {
  if (places_.of(path) == FilePlace::kCache) return Save::kNone;
  const JobProgress progress = stopped_at_ ? JobProgress::kEnough : options_.progress();
  if (progress == JobProgress::kNotStarted) return Save::kNone;
  if (progress == JobProgress::kEarly) {
    discarded_.insert(path);
    return Save::kDiscard;
  }
  if (!stopped_at_) stopped_at_ = as_shown(path);
  return Save::kStop;
}

FileKeeper::Save FileKeeper::save_by_name(const FileCall& call, const std::string& path) {
  if (saving_.contains(call.thread)) return Save::kDiscard;
  return is_named_like_checkpoint(path) ? begin_save(path) : Save::kNone;
}

GuardOutcome FileKeeper::finish() {
  // Contents come before their folders. An empty checkpoint-100/ would mislead a job that resumes.
  const bool tidy = stopped_at_ || !discarded_.empty() ||
                    std::ranges::any_of(made_, [](const auto& file) { return file.second; });
  std::set<std::string> added;
  std::error_code error;
  for (auto file = made_.rbegin(); file != made_.rend(); ++file) {
    const auto& [path, discard] = *file;
    if (discard) unlink(path.c_str());
    if (tidy) rmdir(path.c_str());
    if (places_.of(path) == FilePlace::kUser && fs::is_regular_file(path, error)) added.insert(path);
  }
  made_.clear();
  fs::remove_all(copies_folder_, error);
  return {stopped_at_, as_shown(discarded_), as_shown(kept_), as_shown(refused_), as_shown(added)};
}

}  // namespace fastmon
