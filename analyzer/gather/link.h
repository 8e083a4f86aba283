// A connection between two tasks, which carries whole messages.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace fastmon {

struct LinkError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A host and a TCP port or, without a host, a name that only this machine and user can reach.
struct LinkAddress {
  std::string host;
  int port = 0;
  std::string local_name;
};

class TaskLink {
 public:
  using Duration = std::chrono::milliseconds;

  // Nothing if nobody listens there.
  static std::optional<TaskLink> connect(const LinkAddress& address);

  // On every interface, unless the host is a loopback address. Nothing if the address is taken.
  static std::optional<TaskLink> listen(const LinkAddress& address);
  std::optional<TaskLink> accept(Duration patience) const;

  TaskLink(TaskLink&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  TaskLink& operator=(TaskLink&& other) noexcept;
  ~TaskLink();

  // How long the other side may stay silent, or take nothing in. 0: for as long as it lives.
  void set_patience(Duration patience) const;

  // Both throw LinkError. An empty message says only that the sender lives, and is passed over.
  void send(std::string_view message) const;
  std::string receive() const;

  // A short message, from a side that may be any program. Nothing until all of it has come, so it never
  // waits.
  std::optional<std::string> take_greeting() const;

 private:
  explicit TaskLink(int descriptor) : descriptor_(descriptor) {}

  void read_all(char* buffer, size_t size) const;

  int descriptor_;
};

}  // namespace fastmon
