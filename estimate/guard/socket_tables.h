// Which of this machine's sockets would receive what is sent to an address, by the tables in /proc/net.
#pragma once

#include <netinet/in.h>

#include <string>
#include <vector>

namespace fastmon::guard {

struct Endpoint {
  in6_addr host{};  // An IPv4 address is mapped.
  uint16_t port = 0;
};

// From the bytes of a socket address. Throws std::system_error unless it is IPv4's or IPv6's.
Endpoint endpoint_in(const std::string& address);
std::string text_of(const Endpoint& endpoint);
bool is_local(const Endpoint& endpoint);

// These give inodes. An abstract name is spelled with @ for each zero.
std::vector<ino_t> receivers_at(const Endpoint& local, bool datagrams);
std::vector<ino_t> unix_sockets_named(const std::string& name);

}  // namespace fastmon::guard
