#include "analyzer/guard/job_thread.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <filesystem>
#include <system_error>

namespace fastmon {
namespace {

[[noreturn]] void fail(int error) { throw std::system_error(error, std::generic_category()); }

// Empty unless `path` is a symbolic link.
std::string link_target(const std::string& path) {
  char target[PATH_MAX];
  const ssize_t size = readlink(path.c_str(), target, sizeof target);
  if (size < 0 && errno != EINVAL && errno != ENOENT) fail(errno);
  return {target, size < 0 ? 0 : static_cast<size_t>(size)};
}

std::string take_first_name(std::string& path) {
  const size_t begin = std::min(path.find_first_not_of('/'), path.size()), end = path.find('/', begin);
  std::string name = path.substr(begin, end - begin);
  path.erase(0, path.find_first_not_of('/', end));
  return name;
}

}  // namespace

void JobThread::read(uint64_t address, void* to, size_t size) const {
  const iovec local{to, size}, remote{reinterpret_cast<void*>(address), size};
  if (process_vm_readv(id_, &local, 1, &remote, 1, 0) < 0) fail(errno);
}

void JobThread::write(uint64_t address, const void* from, size_t size) const {
  const iovec local{const_cast<void*>(from), size}, remote{reinterpret_cast<void*>(address), size};
  if (process_vm_writev(id_, &local, 1, &remote, 1, 0) < 0) fail(errno);
}

std::string JobThread::read_path(uint64_t address) const {
  constexpr size_t kPiece = 512;  // Pieces end at multiples of it, so that none runs into an unmapped page.
  std::string path;
  while (path.size() < PATH_MAX) {
    char piece[kPiece];
    const size_t size = kPiece - (address + path.size()) % kPiece;
    read(address + path.size(), piece, size);
    const size_t length = strnlen(piece, size);
    path.append(piece, length);
    if (length < size) return path;
  }
  fail(ENAMETOOLONG);
}

// realpath would fail on a file that is yet to be made, and take /proc/self, so /dev/fd too, for this
// process.
std::string JobThread::resolve(int folder, const std::string& path, bool follow_last_link) const {
  constexpr int kMostLinks = 40;
  if (path.empty()) fail(ENOENT);
  const std::string own = "/proc/" + std::to_string(id_);
  std::string done, left = path;
  if (path[0] != '/') {
    done =
        std::filesystem::read_symlink(own + (folder == AT_FDCWD ? "/cwd" : "/fd/" + std::to_string(folder)));
    if (done == "/") done.clear();
  }
  for (int links = 0; !left.empty();) {
    const std::string name = take_first_name(left);
    if (name == "..") done.erase(std::min(done.rfind('/'), done.size()));
    if (name.empty() || name == "." || name == "..") continue;
    std::string next = done;
    next.append("/").append(name);
    if (next == "/proc/self" || next == "/proc/thread-self") next = own;
    const std::string target = left.empty() && !follow_last_link ? "" : link_target(next);
    if (target.empty()) {
      done = next;
      continue;
    }
    if (++links > kMostLinks) fail(ELOOP);
    if (target[0] == '/') done.clear();
    left.insert(0, target + "/");
  }
  return done.empty() ? "/" : done;
}

}  // namespace fastmon
