#include "estimate/guard/job_thread.h"

#include <fcntl.h>
#include <sys/uio.h>

#include <cstring>
#include <fstream>

#include "estimate/guard/system.h"

namespace fastmon::guard {

void JobThread::read(uint64_t address, void* to, size_t size) const {
  const iovec local{to, size}, remote{reinterpret_cast<void*>(address), size};
  if (static_cast<size_t>(checked(process_vm_readv(id_, &local, 1, &remote, 1, 0))) < size) fail(EFAULT);
}

void JobThread::write(uint64_t address, const void* from, size_t size) const {
  const iovec local{const_cast<void*>(from), size}, remote{reinterpret_cast<void*>(address), size};
  if (static_cast<size_t>(checked(process_vm_writev(id_, &local, 1, &remote, 1, 0))) < size) fail(EFAULT);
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

std::string JobThread::entry(std::string_view name) const {
  return join("/proc/" + std::to_string(id_), name);
}

std::string JobThread::descriptor(int number) const {
  return entry(number == AT_FDCWD ? "cwd" : "fd/" + std::to_string(number));
}

int64_t JobThread::field(std::string_view file, std::string_view label) const {
  std::ifstream lines(entry(file));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(label)) return std::strtoll(line.c_str() + label.size(), nullptr, 0);
  }
  fail(EBADF);
}

bool JobThread::is_fastmon() const {
  std::string name;
  std::getline(std::ifstream(entry("comm")), name);
  return name == "fastmon" || name == "fastmon-pulse";
}

}  // namespace fastmon::guard
