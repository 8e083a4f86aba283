// Looks at a thread of the job from outside, while it waits in a call. Failures throw std::system_error.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace fastmon {

class JobThread {
 public:
  explicit JobThread(pid_t id) : id_(id) {}

  void read(uint64_t address, void* to, size_t size) const;
  void write(uint64_t address, const void* from, size_t size) const;
  std::string read_path(uint64_t address) const;

  // The absolute path that `path` means to the thread, from its descriptor `folder`. It need not exist.
  std::string resolve(int folder, const std::string& path, bool follow_last_link) const;

 private:
  pid_t id_;
};

}  // namespace fastmon
