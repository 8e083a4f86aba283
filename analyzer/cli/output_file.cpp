#include "analyzer/cli/output_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <system_error>

#include "analyzer/read/files/find_traces.h"
#include "analyzer/read/input_error.h"
#include "analyzer/read/vitals/tail_reader.h"

namespace fastmon {
namespace {

namespace fs = std::filesystem;

using Stream = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr std::array kFatalSignals = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
constexpr mode_t kReadableByAll = 0666;  // Less the umask: a node exporter runs as another user.

std::atomic<const char*> draft_in_progress = nullptr;

void remove_draft_and_die(int signal) {
  if (const char* path = draft_in_progress) unlink(path);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

[[noreturn]] void refuse_existing(const std::string& path) {
  throw std::runtime_error(path + " exists. Add --force to replace it.");
}

[[noreturn]] void fail(const std::string& path) {
  throw std::system_error(errno, std::generic_category(), "cannot write " + path);
}

// Nobody may read the new file who could not read the old.
void copy_access(const fs::path& old, const struct stat& status, int descriptor) {
  constexpr const char* kAccessList = "system.posix_acl_access";
  constexpr size_t kLongestAttribute = 64 << 10;
  const bool same_group = fchown(descriptor, status.st_uid, status.st_gid) == 0 ||
                          fchown(descriptor, static_cast<uid_t>(-1), status.st_gid) == 0;
  std::string list(kLongestAttribute, '\0');
  const ssize_t size = getxattr(old.c_str(), kAccessList, list.data(), list.size());
  fremovexattr(descriptor, kAccessList);  // The folder may have handed one down.
  const bool same_list =
      size <= 0 || fsetxattr(descriptor, kAccessList, list.data(), static_cast<size_t>(size), 0) == 0;
  mode_t mode = status.st_mode & (S_IRWXU | S_IRWXG | S_IRWXO);
  if (!same_group || !same_list) mode &= S_IRWXU | S_IRWXO | (mode & S_IRWXO) << 3;
  fchmod(descriptor, mode);
}

// A hidden file beside the target, under a name that no collector of *.prom or *.csv picks up.
class Draft {
 public:
  explicit Draft(const fs::path& target) : path_(target.parent_path() / ".fastmon-XXXXXX") {
    for (size_t i = 0; i < kFatalSignals.size(); ++i) {
      struct sigaction action {};
      action.sa_handler = remove_draft_and_die;
      sigaction(kFatalSignals[i], nullptr, &before_[i]);
      if (before_[i].sa_handler == SIG_DFL) sigaction(kFatalSignals[i], &action, nullptr);
    }
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  ~Draft() {
    if (draft_in_progress) unlink(path_.c_str());
    draft_in_progress = nullptr;
    for (size_t i = 0; i < kFatalSignals.size(); ++i) sigaction(kFatalSignals[i], &before_[i], nullptr);
  }

  Stream open(const fs::path& target) {
    const int descriptor = mkstemp(path_.data());
    if (descriptor < 0) return {nullptr, std::fclose};
    draft_in_progress = path_.c_str();
    if (struct stat status = {}; stat(target.c_str(), &status) == 0) {
      copy_access(target, status, descriptor);
    } else {
      const mode_t mask = umask(0);
      umask(mask);
      fchmod(descriptor, kReadableByAll & ~mask);
    }
    return {fdopen(descriptor, "w"), std::fclose};
  }

  bool move_to(const fs::path& target) { return std::rename(path_.c_str(), target.c_str()) == 0; }

 private:
  std::string path_;
  std::array<struct sigaction, kFatalSignals.size()> before_{};
};

// Such as /dev/stdout or a pipe: nothing there can be lost, and nothing may be renamed over it.
bool is_stream(const std::string& path) {
  std::error_code error;
  return path == "-" || fs::is_character_file(path, error) || fs::is_fifo(path, error);
}

// A trace, its tail file, a log or an archive, any of which may be the only copy.
bool holds_a_run(const std::string& path) try {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return false;
  if (is_tail_file(fs::canonical(path, error))) return true;
  return find_traces({path}).holds_traces;
} catch (const InputError&) {
  return true;  // The output of `fastmon reduce`, from nodes that had nothing.
}

// Also where it cannot be read, as when it is past a limit.
bool is_input(const std::string& path, const std::vector<std::string>& inputs) {
  const auto is_same = [&](const std::string& input) {
    std::error_code error;
    return fs::equivalent(path, input == "-" ? "/dev/stdin" : input, error);
  };
  return std::ranges::any_of(inputs, [&](const std::string& pattern) {
    try {
      return std::ranges::any_of(expand_path(pattern), is_same);
    } catch (const InputError&) {
      return false;
    }
  });
}

void fill(std::FILE* out, const std::string& path, const std::function<void(std::FILE*)>& write) {
  if (out == nullptr) fail(path);
  try {
    write(out);
  } catch (const std::system_error& error) {
    if (std::ferror(out) == 0) throw;
    throw std::system_error(error.code(), "cannot write " + path);
  }
  if (std::fflush(out) != 0 || std::ferror(out) != 0) fail(path);
}

// Another program may have made the file meanwhile. Unlike RENAME_NOREPLACE, this works on NFS too.
void claim(const std::string& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL, kReadableByAll);
  if (descriptor < 0) errno == EEXIST ? refuse_existing(path) : fail(path);
  close(descriptor);
}

}  // namespace

void check_output(const OutputFile& output, const std::vector<std::string>& inputs) {
  if (output.path.empty()) throw std::invalid_argument("the output needs a file's name, or - for stdout");
  if (is_stream(output.path)) return;
  std::error_code error;
  if (fs::is_directory(output.path, error))
    throw std::runtime_error(output.path + " is a folder. Name a file to write.");
  if (fs::exists(fs::symlink_status(output.path, error))) {
    if (holds_a_run(output.path))
      throw std::runtime_error(output.path + " is a trace, or holds one. Name another file.");
    if (is_input(output.path, inputs))
      throw std::runtime_error(output.path + " is an input of this command. Name another file.");
    if (!output.replace) refuse_existing(output.path);
  }
  if (access(fs::weakly_canonical(fs::absolute(output.path), error).parent_path().c_str(), W_OK) != 0)
    fail(output.path);
}

void write_whole(const OutputFile& output, const std::function<void(std::FILE*)>& write) {
  if (output.path == "-") return fill(stdout, "the output", write);
  if (is_stream(output.path))
    return fill(Stream(std::fopen(output.path.c_str(), "w"), std::fclose).get(), output.path, write);

  const fs::path target = fs::weakly_canonical(fs::absolute(output.path));
  Draft draft(target);
  Stream stream = draft.open(target);
  fill(stream.get(), output.path, write);
  if (std::fclose(stream.release()) != 0) fail(output.path);
  if (!output.replace) claim(output.path);
  if (!draft.move_to(target)) fail(output.path);
}

}  // namespace fastmon
