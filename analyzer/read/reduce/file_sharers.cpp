#include "analyzer/read/reduce/file_sharers.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <thread>

#include "analyzer/infer/hash.h"
#include "analyzer/read/limits.h"
#include "analyzer/read/load_run.h"

namespace fastmon {
namespace {

using namespace std::chrono_literals;

constexpr auto kStartSpread = 2s;  // Between the first and the last task of a launch.
constexpr int kTaskBits = 24, kKeyBits = 38;

void fold_into(uint64_t& key, const std::string& text) { key = hash_of(key, std::hash<std::string>()(text)); }

// Empty if there is none. The names on the way go into `key`, as folders of links may share their first file.
std::string first_file_under(const std::string& path, int depth, uint64_t& key) {
  std::error_code error;
  if (std::filesystem::is_regular_file(path, error)) return path;
  std::set<std::string> entries;
  for (std::filesystem::directory_iterator entry(path, error), end;
       depth <= limits::kFolderDepth && entry != end; entry.increment(error)) {
    if (!entry->path().filename().string().starts_with('.')) entries.insert(entry->path().filename());
  }
  for (const std::string& entry : entries) fold_into(key, entry);
  for (const std::string& entry : entries) {
    std::string file = first_file_under(std::filesystem::path(path) / entry, depth + 1, key);
    if (!file.empty()) return file;
  }
  return {};
}

std::vector<std::string> existing_paths(const std::string& pattern) try {
  return expand_path(pattern);
} catch (const InputError&) {
  return {};
}

struct flock byte_of(uint64_t key, int task, int16_t type) {
  const auto start = static_cast<off_t>((key >> (64 - kKeyBits) << kTaskBits) + static_cast<uint64_t>(task));
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = 1};
}

}  // namespace

FileSharers::FileSharers(const TaskPlace& place, const std::vector<std::string>& paths)
    : index_(place.index), count_(place.count), key_(hash_of(place.count)) {
  fold_into(key_, place.launch);
  if (count_ > 1) lock_witnesses(paths.empty() ? std::vector{default_folder()} : paths);
  deadline_ = std::chrono::steady_clock::now() + (witnesses_.empty() ? 0s : kStartSpread);
  distance_ = std::async(std::launch::async, [this] { return find_next_sharer(); });
}

FileSharers::~FileSharers() {
  distance_.wait();
  std::this_thread::sleep_until(deadline_);
  for (const int descriptor : witnesses_) close(descriptor);
}

void FileSharers::lock_witnesses(const std::vector<std::string>& paths) {
  std::set<dev_t> devices;
  for (const std::string& pattern : paths) {
    for (const std::string& path : existing_paths(pattern)) {
      fold_into(key_, path);
      struct stat status = {};
      if (stat(path.c_str(), &status) != 0 || devices.contains(status.st_dev)) continue;
      const std::string file = first_file_under(path, 0, key_);
      if (file.empty()) continue;
      devices.insert(status.st_dev);
      witnesses_.push_back(open(file.c_str(), O_RDONLY | O_CLOEXEC));
    }
  }
  // Unlike a process's locks, these last when the same file is opened and closed to be read.
  struct flock own = byte_of(key_, index_, F_RDLCK);
  for (const int descriptor : witnesses_) fcntl(descriptor, F_OFD_SETLK, &own);
}

bool FileSharers::sees(int task) const {
  return !witnesses_.empty() && std::ranges::all_of(witnesses_, [&](int descriptor) {
    const struct flock wanted = byte_of(key_, task, F_WRLCK);
    struct flock held = wanted;
    // Another program's lock on the whole file is no task's.
    return fcntl(descriptor, F_OFD_GETLK, &held) == 0 && held.l_type == F_RDLCK &&
           held.l_start == wanted.l_start;
  });
}

int FileSharers::find_next_sharer() const {
  // One that started earlier may be gone by the deadline, so each look goes up to the nearest seen so far.
  int nearest = count_;
  for (bool last = false; !last && nearest > 1;
       std::this_thread::sleep_for(last || nearest == 1 ? 0ms : 50ms)) {
    last = std::chrono::steady_clock::now() >= deadline_;
    for (int distance = 1; distance < nearest; ++distance) {
      if (sees((index_ + distance) % count_)) nearest = distance;
    }
  }
  return nearest;
}

bool FileSharers::stands_in_for(int task) const {
  return task == index_ || (task - index_ + count_) % count_ < distance_.get();
}

}  // namespace fastmon
