// Small helpers round system calls. Failures throw std::system_error, whose number the job's call returns.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <climits>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace fastmon::guard {

[[noreturn]] inline void fail(int error) { throw std::system_error(error, std::generic_category()); }

template <typename Result>
Result checked(Result result) {
  if (result < 0) fail(errno);
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

// Empty, with errno set, unless `path` is a symbolic link.
inline std::string link_target(const std::string& path) {
  char target[PATH_MAX];
  const ssize_t size = readlink(path.c_str(), target, sizeof target);
  return {target, size < 0 ? 0 : static_cast<size_t>(size)};
}

// These four take absolute paths without dots or a final slash.
inline std::string join(std::string_view folder, std::string_view name) {
  return std::string(folder == "/" ? "" : folder).append("/").append(name);
}

inline std::string parent_of(const std::string& path) {
  return path.substr(0, std::max<size_t>(path.rfind('/'), 1));
}

inline std::string name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

inline bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

}  // namespace fastmon::guard
