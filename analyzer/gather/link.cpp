#include "analyzer/gather/link.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

namespace fastmon {
namespace {

struct FrameHeader {
  uint64_t packed_bytes = 0, bytes = 0;
};

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t size = 0;

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int open() const { return socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0); }
};

std::vector<Endpoint> endpoints_of(const LinkAddress& address, bool any_interface) {
  std::vector<Endpoint> endpoints;
  if (address.host.empty()) {
    // A name that starts with a zero byte is no file, so nothing is left behind.
    sockaddr_un local{AF_UNIX};
    address.local_name.copy(local.sun_path + 1, sizeof local.sun_path - 1);
    std::memcpy(&endpoints.emplace_back(Endpoint{.size = sizeof local}).storage, &local, sizeof local);
    return endpoints;
  }
  const addrinfo hints{
      .ai_flags = any_interface ? AI_PASSIVE : 0, .ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(any_interface ? nullptr : address.host.c_str(), std::to_string(address.port).c_str(),
                  &hints, &found) != 0)
    return {};
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next)
    std::memcpy(&endpoints.emplace_back(Endpoint{.size = one->ai_addrlen}).storage, one->ai_addr,
                one->ai_addrlen);
  freeaddrinfo(found);
  return endpoints;
}

void set_option(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof value);
}

// False for another user's process on this machine.
bool prepare(int descriptor) {
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  getsockname(descriptor, reinterpret_cast<sockaddr*>(&own), &size);
  if (own.ss_family == AF_UNIX) {
    ucred peer{};
    size = sizeof peer;
    return getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
  }
  // A node that loses its power closes no connection.
  set_option(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, 30);
  set_option(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
  return true;
}

[[noreturn]] void fail(ssize_t result) {
  throw LinkError(result < 0 && errno == EAGAIN ? "stopped answering" : "ended early");
}

}  // namespace

std::optional<TaskLink> TaskLink::connect(const LinkAddress& address) {
  for (const Endpoint& endpoint : endpoints_of(address, false)) {
    TaskLink link(endpoint.open());
    link.set_patience(std::chrono::seconds(2));
    if (::connect(link.descriptor_, endpoint.address(), endpoint.size) == 0 && prepare(link.descriptor_))
      return link;
  }
  return std::nullopt;
}

std::optional<TaskLink> TaskLink::listen(const LinkAddress& address) {
  for (const Endpoint& endpoint : endpoints_of(address, !address.host.starts_with("127."))) {
    TaskLink link(endpoint.open());
    set_option(link.descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(link.descriptor_, endpoint.address(), endpoint.size) == 0 &&
        ::listen(link.descriptor_, SOMAXCONN) == 0)
      return link;
  }
  return std::nullopt;
}

std::optional<TaskLink> TaskLink::accept(Duration patience) const {
  pollfd waiting{descriptor_, POLLIN};
  if (poll(&waiting, 1, static_cast<int>(patience.count())) <= 0) return std::nullopt;
  TaskLink link(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC));
  if (link.descriptor_ < 0 || !prepare(link.descriptor_)) return std::nullopt;
  return link;
}

TaskLink& TaskLink::operator=(TaskLink&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

TaskLink::~TaskLink() {
  if (descriptor_ >= 0) close(descriptor_);
}

void TaskLink::set_patience(Duration patience) const {
  const timeval limit{patience.count() / 1000, patience.count() % 1000 * 1000};
  for (const int name : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(descriptor_, SOL_SOCKET, name, &limit, sizeof limit);
}

void TaskLink::send(std::string_view message) const {
  FrameHeader header{.bytes = message.size()};
  std::string frame(sizeof header + ZSTD_compressBound(message.size()), '\0');
  if (!message.empty()) {
    header.packed_bytes =
        ZSTD_compress(&frame[sizeof header], frame.size() - sizeof header, message.data(), message.size(), 1);
    if (ZSTD_isError(header.packed_bytes) != 0) throw std::bad_alloc();
  }
  std::memcpy(frame.data(), &header, sizeof header);
  for (std::string_view rest(frame.data(), sizeof header + header.packed_bytes); !rest.empty();) {
    const ssize_t sent = ::send(descriptor_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent <= 0 && errno != EINTR) fail(sent);
    rest.remove_prefix(static_cast<size_t>(std::max<ssize_t>(sent, 0)));
  }
}

void TaskLink::read_all(char* buffer, size_t size) const {
  for (size_t filled = 0; filled < size;) {
    const ssize_t got = recv(descriptor_, buffer + filled, size - filled, 0);
    if (got == 0 || (got < 0 && errno != EINTR)) fail(got);
    filled += static_cast<size_t>(std::max<ssize_t>(got, 0));
  }
}

std::optional<std::string> TaskLink::take_greeting() const {
  constexpr size_t kMostBytes = 256;
  struct {
    FrameHeader header;
    char packed[kMostBytes];
  } frame{};
  const ssize_t got = recv(descriptor_, &frame, sizeof frame, MSG_PEEK | MSG_DONTWAIT);
  if (got == 0 || (got < 0 && errno != EAGAIN)) fail(got);
  const FrameHeader& header = frame.header;
  if (std::cmp_less(got, sizeof header)) return std::nullopt;
  if (header.bytes == 0 || std::max(header.bytes, header.packed_bytes) > kMostBytes)
    throw LinkError("sent a damaged message");
  if (std::cmp_less(got, sizeof header + header.packed_bytes)) return std::nullopt;
  return receive();
}

std::string TaskLink::receive() const {
  constexpr size_t kMostBytes = size_t{1} << 31;
  FrameHeader header;
  while (header.bytes == 0) read_all(reinterpret_cast<char*>(&header), sizeof header);
  if (std::max(header.bytes, header.packed_bytes) > kMostBytes) throw LinkError("sent a damaged message");
  std::string packed(header.packed_bytes, '\0'), message(header.bytes, '\0');
  read_all(packed.data(), packed.size());
  if (ZSTD_decompress(message.data(), message.size(), packed.data(), packed.size()) != message.size())
    throw LinkError("sent a damaged message");
  return message;
}

}  // namespace fastmon
