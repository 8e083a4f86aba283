// The calls that only look at a file. Most find it unchanged, and are left to the kernel.
#include <fcntl.h>
#include <sys/syscall.h>

#include <sstream>

#include "estimate/guard/file_call.h"
#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

// A link under /proc stands for its file, where that has no name.
int own_link_flag(const Place& place) { return place.type == S_IFLNK ? AT_SYMLINK_NOFOLLOW : 0; }

// The words of a script's first line, as the kernel splits them: the interpreter, and all the rest.
std::vector<std::string> interpreter_of(const Place& program) {
  char start[256];
  if (program.type != S_IFREG) return {};
  const Descriptor file(open(program.real.c_str(), O_RDONLY | O_CLOEXEC));
  const std::string_view text(start, std::max<ssize_t>(read(file.get(), start, sizeof start), 0));
  if (!text.starts_with("#!")) return {};
  std::istringstream line(std::string(text.substr(2, text.find('\n') - 2)));
  std::string interpreter, rest;
  if (!(line >> interpreter)) return {};
  if (!std::getline(line >> std::ws, rest)) return {interpreter};
  return {interpreter, rest.substr(0, rest.find_last_not_of(" \t") + 1)};
}

}  // namespace

Answer look_at(const FileCall& file) { return file.run_on(file.place.real); }

// A watch cannot be moved later, so it is put on the copy that the job's changes will go to. A large file is
// not worth the room, and the kernel's files change by themselves.
Answer watch(const FileCall& file) {
  constexpr off_t kMostBytes = 64 << 20;
  const Place& place = file.place;
  struct stat status {};
  const bool may_change = place.type == S_IFREG && place.layer == Place::kOriginal &&
                          !is_within(place.real, "/proc") && !is_within(place.real, "/sys") &&
                          access(place.real.c_str(), R_OK | W_OK) == 0 &&
                          stat(place.real.c_str(), &status) == 0 && status.st_size <= kMostBytes;
  return file.run_on(may_change ? file.overlay.store(place) : place.real);
}

// A folder with changes keeps its identity, which tools that delete trees check, but shows their time, by
// which Python finds new modules.
Answer read_status(const FileCall& file) {
  const Place& place = file.place;
  const bool merged = place.is_merged_folder();
  if (!merged && place.reached == place.real) return Answer::allow();
  const std::string stored = file.overlay.stored_path(place.path);
  if (file.call.number() == SYS_statx) {
    struct statx status {
    }, changed{};
    checked(statx(AT_FDCWD, place.real.c_str(), own_link_flag(place), STATX_ALL, &status));
    if (merged && statx(AT_FDCWD, stored.c_str(), 0, STATX_MTIME, &changed) == 0) {
      if (changed.stx_mtime.tv_sec >= status.stx_mtime.tv_sec) status.stx_mtime = changed.stx_mtime;
      status.stx_mode = S_IFDIR | place.change->mode.value_or(status.stx_mode);
    }
    file.call.thread().write(file.after_path(3), &status, sizeof status);
  } else {
    struct stat status {
    }, changed{};
    checked(fstatat(AT_FDCWD, place.real.c_str(), &status, own_link_flag(place)));
    if (merged && stat(stored.c_str(), &changed) == 0) {
      if (changed.st_mtim.tv_sec >= status.st_mtim.tv_sec) status.st_mtim = changed.st_mtim;
      status.st_mode = S_IFDIR | place.change->mode.value_or(status.st_mode);
    }
    file.call.thread().write(file.after_path(1), &status, sizeof status);
  }
  return Answer::result(0);
}

Answer check_access(const FileCall& file) {
  const Place& place = file.place;
  if (place.reached == place.real) return Answer::allow();
  if (place.type != S_IFLNK) checked(access(place.real.c_str(), static_cast<int>(file.after_path(1))));
  return Answer::result(0);
}

Answer read_link(const FileCall& file) {
  const Place& place = file.place;
  if (place.type != S_IFLNK) return Answer::error(EINVAL);
  const bool names_open_file = place.real.starts_with("/proc/") && parent_of(place.real) != "/proc";
  if (place.reached == place.real && !names_open_file) return Answer::allow();
  std::string target = link_target(place.real);
  if (target.empty()) fail(errno);
  if (names_open_file) target = file.overlay.seen_as(target);
  const size_t size = std::min<size_t>(target.size(), static_cast<uint32_t>(file.after_path(2)));
  file.call.thread().write(file.after_path(1), target.data(), size);
  return Answer::result(static_cast<int64_t>(size));
}

// The kernel would look for a script's interpreter among the real files, and tell it the script's stored
// path.
Answer execute(const FileCall& file) {
  const Place& program = file.place;
  const JobThread thread = file.call.thread();
  std::vector<std::string> words = interpreter_of(program);
  if (words.empty()) return file.run_on(program.real);
  const Place interpreter = file.overlay.resolve(thread, AT_FDCWD, words[0], LastLink::kFollow);
  if (interpreter.type == 0) return Answer::error(ENOENT);
  if (program.reached == program.real && interpreter.reached == interpreter.real) return Answer::allow();
  if (interpreter.real == program.real) return Answer::error(ELOOP);
  checked(access(program.real.c_str(), X_OK));

  std::vector<uint64_t> given{file.call.argument(0)};
  const uint64_t list = file.call.argument(1);
  for (uint64_t at = list; at != 0 && thread.read<uint64_t>(at) != 0; at += sizeof at) {
    if (at != list) given.push_back(thread.read<uint64_t>(at));
  }
  given.push_back(0);
  return Answer::redirect([words, given, real = interpreter.real](Arguments& arguments, const Push& push) {
    std::vector<uint64_t> pointers;
    pointers.reserve(words.size() + given.size());
    for (const std::string& word : words) pointers.push_back(push(word.c_str(), word.size() + 1));
    pointers.insert(pointers.end(), given.begin(), given.end());
    arguments[0] = push(real.c_str(), real.size() + 1);
    arguments[1] = push(pointers.data(), pointers.size() * sizeof(uint64_t));
  });
}

}  // namespace fastmon::guard
