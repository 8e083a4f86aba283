// Looks at a thread of the job from outside, while it waits in a call. Failures throw std::system_error.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace fastmon::guard {

class JobThread {
 public:
  explicit JobThread(pid_t id) : id_(id) {}

  pid_t id() const { return id_; }

  void read(uint64_t address, void* to, size_t size) const;
  void write(uint64_t address, const void* from, size_t size) const;
  std::string read_path(uint64_t address) const;

  template <typename Value>
  Value read(uint64_t address) const {
    Value value;
    read(address, &value, sizeof value);
    return value;
  }

  // Paths under /proc. AT_FDCWD gives the working folder's.
  std::string entry(std::string_view name) const;
  std::string descriptor(int number) const;

  // The number after `label` in such a file as "status", in octal if it starts with 0.
  int64_t field(std::string_view file, std::string_view label) const;

  // Whether it is the fastmon command, or one of the shim's own threads.
  bool is_fastmon() const;

 private:
  pid_t id_;
};

}  // namespace fastmon::guard
