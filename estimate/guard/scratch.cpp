#include "estimate/guard/scratch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>

#include <csignal>
#include <set>

namespace fastmon {
namespace {

using std::filesystem::path;

// Unlike a recursive iterator, it goes on where a folder has vanished or is closed.
std::vector<path> entries_of(const path& folder) {
  std::vector<path> entries;
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(folder, ignored), end; entry != end;
       entry.increment(ignored))
    entries.push_back(entry->path());
  return entries;
}

[[noreturn]] void clean_after_parent(const path& folder, int socket) {
  setsid();
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  for (const path& entry : entries_of("/proc/self/fd")) {  // A reader of our output must not wait for this.
    if (const int descriptor = std::stoi(entry.filename()); descriptor != socket) close(descriptor);
  }
  char nothing = 0;
  TEMP_FAILURE_RETRY(read(socket, &nothing, 1));
  remove_tree(folder);
  _exit(0);
}

// The cleaner is no child of ours, or it would be taken for one of the job's processes.
guard::Descriptor start_cleaner(const path& folder) {
  int sockets[2], adopts_orphans = 0;
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) return guard::Descriptor();
  prctl(PR_GET_CHILD_SUBREAPER, &adopts_orphans);
  prctl(PR_SET_CHILD_SUBREAPER, 0);
  const pid_t child = fork();
  if (child == 0) {
    if (fork() == 0) clean_after_parent(folder, sockets[1]);
    _exit(0);
  }
  if (child > 0) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  prctl(PR_SET_CHILD_SUBREAPER, adopts_orphans);
  close(sockets[1]);
  return guard::Descriptor(sockets[0]);
}

// The job must be able to run what it compiles, wherever it thinks that lies.
path temporary_folder() {
  const char* variable = std::getenv("TMPDIR");
  const char* chosen = variable != nullptr && *variable != '\0' ? variable : "/tmp";
  for (const char* folder : {chosen, "/tmp", "/var/tmp"}) {
    struct statvfs disk {};
    if (access(folder, W_OK) == 0 && statvfs(folder, &disk) == 0 && (disk.f_flag & ST_NOEXEC) == 0)
      return folder;
  }
  return chosen;
}

}  // namespace

// The job may have made folders read-only.
void remove_tree(const path& top) {
  if (unlink(top.c_str()) == 0 || errno != EISDIR) return;
  chmod(top.c_str(), S_IRWXU);
  for (const path& entry : entries_of(top)) remove_tree(entry);
  rmdir(top.c_str());
}

ScratchFolder::ScratchFolder() : ScratchFolder(temporary_folder()) { cleaner_ = start_cleaner(path_); }

ScratchFolder::ScratchFolder(const std::filesystem::path& within_another) {
  std::string name = within_another / "fastmon-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot make a scratch folder in " + within_another.string() + " (TMPDIR)");
  }
  path_ = std::filesystem::canonical(name);
}

ScratchFolder::~ScratchFolder() {
  remove_tree(path_);
  char nothing = 0;
  if (shutdown(cleaner_.get(), SHUT_WR) == 0) TEMP_FAILURE_RETRY(read(cleaner_.get(), &nothing, 1));
}

int64_t disk_usage(const path& folder, const std::vector<pid_t>& processes) {
  constexpr int64_t kBlockBytes = 512, kLeastBytes = 4096;  // Empty files run out too.
  int64_t bytes = 0;
  std::set<ino_t> seen;
  struct stat file {};
  const auto count = [&] {
    if (seen.insert(file.st_ino).second) bytes += std::max(file.st_blocks * kBlockBytes, kLeastBytes);
  };
  for (std::vector<path> left{folder}; !left.empty();) {
    const path next = std::move(left.back());
    left.pop_back();
    for (const path& entry : entries_of(next)) {
      if (lstat(entry.c_str(), &file) != 0) continue;
      count();
      if (S_ISDIR(file.st_mode)) left.push_back(entry);
    }
  }
  for (const pid_t pid : processes) {
    for (const path& entry : entries_of("/proc/" + std::to_string(pid) + "/fd")) {
      if (guard::is_within(guard::link_target(entry), folder.native()) && stat(entry.c_str(), &file) == 0)
        count();
    }
  }
  return bytes;
}

}  // namespace fastmon
