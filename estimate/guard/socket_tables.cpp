#include "estimate/guard/socket_tables.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <cinttypes>
#include <cstring>
#include <fstream>
#include <memory>

#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

constexpr int kLastWord = 3;  // Of an IPv6 address, where a mapped IPv4 address lies.

in6_addr mapped(in_addr_t address) {
  in6_addr host{};
  host.s6_addr32[kLastWord - 1] = htonl(0xffff);
  host.s6_addr32[kLastWord] = address;
  return host;
}

bool same_host(const in6_addr& one, const in6_addr& other) { return IN6_ARE_ADDR_EQUAL(&one, &other); }

// The tables print each word of an address as a number.
in6_addr host_from_table(const std::string& digits) {
  constexpr size_t kWordDigits = 8;
  in6_addr host{};
  for (size_t i = 0; i < digits.size() / kWordDigits; ++i)
    host.s6_addr32[i] =
        static_cast<uint32_t>(std::stoul(digits.substr(i * kWordDigits, kWordDigits), nullptr, 16));
  return digits.size() == kWordDigits ? mapped(host.s6_addr32[0]) : host;
}

}  // namespace

Endpoint endpoint_in(const std::string& address) {
  sockaddr_in four{};
  sockaddr_in6 six{};
  std::memcpy(&four, address.data(), std::min(address.size(), sizeof four));
  std::memcpy(&six, address.data(), std::min(address.size(), sizeof six));
  if (four.sin_family != AF_INET && four.sin_family != AF_INET6) fail(EAFNOSUPPORT);
  Endpoint endpoint{four.sin_family == AF_INET ? mapped(four.sin_addr.s_addr) : six.sin6_addr,
                    ntohs(four.sin_port)};
  // As a destination, the wildcard means this machine.
  if (same_host(endpoint.host, in6addr_any)) endpoint.host = in6addr_loopback;
  if (same_host(endpoint.host, mapped(INADDR_ANY))) endpoint.host = mapped(htonl(INADDR_LOOPBACK));
  return endpoint;
}

std::string text_of(const Endpoint& endpoint) {
  char host[INET6_ADDRSTRLEN];
  const std::string port = ":" + std::to_string(endpoint.port);
  if (IN6_IS_ADDR_V4MAPPED(&endpoint.host))
    return inet_ntop(AF_INET, &endpoint.host.s6_addr32[kLastWord], host, sizeof host) + port;
  return "[" + std::string(inet_ntop(AF_INET6, &endpoint.host, host, sizeof host)) + "]" + port;
}

bool is_local(const Endpoint& endpoint) {
  const in6_addr& host = endpoint.host;
  if (IN6_IS_ADDR_LOOPBACK(&host)) return true;
  if (IN6_IS_ADDR_V4MAPPED(&host) && ntohl(host.s6_addr32[kLastWord]) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET)
    return true;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return false;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    const int family = one->ifa_addr != nullptr ? one->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    const size_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (same_host(host, endpoint_in({reinterpret_cast<const char*>(one->ifa_addr), size}).host)) return true;
  }
  return false;
}

std::vector<ino_t> receivers_at(const Endpoint& local, bool datagrams) {
  constexpr unsigned kListening = 10;
  std::vector<ino_t> sockets;
  for (const char* version : {"", "6"}) {
    std::ifstream table(std::string(datagrams ? "/proc/net/udp" : "/proc/net/tcp") + version);
    for (std::string row; std::getline(table, row);) {
      char digits[33];
      unsigned port = 0, state = 0;
      uint64_t inode = 0;
      constexpr const char* kRow = "%*d: %32[0-9A-F]:%x %*s %x %*s %*s %*s %*s %*s %" SCNu64;
      if (std::sscanf(row.c_str(), kRow, digits, &port, &state, &inode) != 4) continue;
      if (port != local.port || (!datagrams && state != kListening)) continue;
      const in6_addr host = host_from_table(digits);
      if (same_host(host, local.host) || same_host(host, in6addr_any) ||
          (same_host(host, mapped(INADDR_ANY)) && IN6_IS_ADDR_V4MAPPED(&local.host))) {
        sockets.push_back(inode);
      }
    }
  }
  return sockets;
}

std::vector<ino_t> unix_sockets_named(const std::string& name) {
  std::vector<ino_t> sockets;
  std::ifstream table("/proc/net/unix");
  for (std::string row; std::getline(table, row);) {
    uint64_t inode = 0;
    int name_at = 0;
    if (std::sscanf(row.c_str(), "%*s %*s %*s %*s %*s %*s %" SCNu64 " %n", &inode, &name_at) == 1 &&
        row.substr(name_at) == name) {
      sockets.push_back(inode);
    }
  }
  return sockets;
}

}  // namespace fastmon::guard
