#include "estimate/guard/network.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/xattr.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "estimate/guard/socket_tables.h"
#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

constexpr size_t kPathOffset = offsetof(sockaddr_un, sun_path);

std::string read_address(const JobThread& thread, uint64_t at, uint32_t size) {
  if (size < sizeof(sa_family_t) || size > sizeof(sockaddr_storage)) fail(EINVAL);
  std::string address(size, '\0');
  thread.read(at, address.data(), size);
  return address;
}

sa_family_t family_of(const std::string& address) {
  sa_family_t family = 0;
  std::memcpy(&family, address.data(), sizeof family);
  return family;
}

// Empty unless it is a Unix socket's in the file system.
std::string path_in(const std::string& address) {
  return family_of(address) == AF_UNIX ? address.c_str() + kPathOffset : "";
}

Answer with_address(int index, std::string address) {
  return Answer::redirect([index, address = std::move(address)](Arguments& arguments, const Push& push) {
    arguments[index] = push(address.data(), address.size());
    arguments[index + 1] = address.size();
  });
}

bool is_datagram_socket(const std::string& link) {
  char protocol[32] = {};
  getxattr(link.c_str(), "system.sockprotoname", protocol, sizeof protocol - 1);
  return std::string_view(protocol).starts_with("UDP");
}

// Without a name server, a launcher must still find the machine by its own name.
void name_this_machine(Overlay& overlay) {
  char name[HOST_NAME_MAX + 1] = {};
  std::error_code absent;
  const std::string path = std::filesystem::canonical("/etc/hosts", absent);
  if (absent || gethostname(name, HOST_NAME_MAX) != 0) return;
  std::stringstream hosts;
  hosts << std::ifstream(path).rdbuf();
  for (std::string line; std::getline(hosts, line);) {
    std::istringstream words(line.substr(0, line.find('#')));
    for (std::string word; words >> word;) {
      if (word == name) return;
    }
  }
  overlay.substitute(path, hosts.str() + "\n127.0.0.1 " + name + "\n");
}

}  // namespace

Network::Network(Overlay& overlay, bool open) : overlay_(overlay), open_(open) {
  if (!open) name_this_machine(overlay);
}

void Network::add_routes(Routes& routes) {
  const auto listen = [this](const Call& call) {
    adopt(call);
    return Answer::allow();
  };
  routes.push_back({SYS_socket, [this](const Call& call) { return make_socket(call); }});
  routes.push_back({SYS_bind, [this](const Call& call) { return bind(call); }});
  routes.push_back({SYS_listen, listen});
  routes.push_back({SYS_connect, [this](const Call& call) { return reach(call, 1); }});
  routes.push_back({SYS_sendto, [this](const Call& call) { return reach(call, 4); }, {.argument = 4}});
  routes.push_back({SYS_sendmsg, [this](const Call& call) { return send_messages(call, 1); }});
  routes.push_back(
      {SYS_sendmmsg, [this](const Call& call) { return send_messages(call, call.argument(2)); }});
}

Answer Network::make_socket(const Call& call) const {
  const int family = call.integer(0), protocol = call.integer(2);
  const int type = call.integer(1) & ~(SOCK_NONBLOCK | SOCK_CLOEXEC);
  const bool tcp = type == SOCK_STREAM && (protocol == 0 || protocol == IPPROTO_TCP);
  const bool udp = type == SOCK_DGRAM && (protocol == 0 || protocol == IPPROTO_UDP);
  const bool asks_kernel =
      family == AF_NETLINK && (protocol == NETLINK_ROUTE || protocol == NETLINK_SOCK_DIAG);
  const bool known =
      family == AF_UNIX || asks_kernel || ((family == AF_INET || family == AF_INET6) && (tcp || udp));
  return open_ || known ? Answer::allow() : Answer::error(EAFNOSUPPORT);
}

// Any of these calls may give the socket an address.
void Network::adopt(const Call& call) {
  struct stat socket {};
  if (stat(call.thread().descriptor(call.integer(0)).c_str(), &socket) != 0) fail(EBADF);
  if (!S_ISSOCK(socket.st_mode)) fail(ENOTSOCK);
  own_.insert(socket.st_ino);
}

void Network::refuse(const std::string& what, int error) {
  constexpr size_t kMostNamed = 100;
  ++refusals_;
  if (refused_.size() < kMostNamed && std::ranges::count(refused_, what) == 0) refused_.push_back(what);
  fail(error);
}

// An address has room for about 100 characters.
std::string Network::unix_address(const std::string& real) {
  std::string path = real;
  if (path.size() >= sizeof sockaddr_un::sun_path) {
    Descriptor opened(checked(open(parent_of(real).c_str(), O_PATH | O_CLOEXEC)));
    struct stat status {};
    checked(fstat(opened.get(), &status));
    const Descriptor& folder = folders_.try_emplace(status.st_ino, std::move(opened)).first->second;
    path = join(JobThread(getpid()).descriptor(folder.get()), name_of(real));
    if (path.size() >= sizeof sockaddr_un::sun_path) fail(ENAMETOOLONG);
  }
  const sa_family_t family = AF_UNIX;
  return std::string(reinterpret_cast<const char*>(&family), sizeof family) + path + '\0';
}

Answer Network::bind(const Call& call) {
  adopt(call);
  const std::string path = path_in(read_address(call.thread(), call.argument(1), call.integer(2)));
  if (path.empty()) return Answer::allow();
  const Place place = overlay_.resolve(call.thread(), AT_FDCWD, path, LastLink::kKeep);
  if (place.type != 0) return Answer::error(EADDRINUSE);
  const std::string real = place.layer == Place::kOpen ? place.real : overlay_.add(place);
  return place.reached == real ? Answer::allow() : with_address(1, unix_address(real));
}

void Network::check_internet(const Call& call, const std::string& address) {
  constexpr uint16_t kNameService = 53;
  const Endpoint endpoint = endpoint_in(address);
  const bool datagrams = is_datagram_socket(call.thread().descriptor(call.integer(0)));
  const bool local = is_local(endpoint);
  const std::vector<ino_t> receivers = local ? receivers_at(endpoint, datagrams) : std::vector<ino_t>{};
  if (!receivers.empty() && std::ranges::all_of(receivers, [&](ino_t one) { return own_.contains(one); }))
    return;
  const int error = local ? ECONNREFUSED : ENETUNREACH;
  if (endpoint.port == kNameService) refuse("a name server", error);
  // The job's own server may not be up yet, and programs connect a UDP socket just to learn their address.
  if ((local && receivers.empty()) || (datagrams && call.number() == SYS_connect)) fail(error);
  refuse(text_of(endpoint), error);
}

std::optional<std::string> Network::route(const Call& call, const std::string& address) {
  adopt(call);
  const sa_family_t family = family_of(address);
  if (const std::string path = path_in(address); !path.empty()) {
    const Place place = overlay_.resolve(call.thread(), AT_FDCWD, path, LastLink::kFollow);
    if (place.type != S_IFSOCK) fail(place.type == 0 ? ENOENT : ECONNREFUSED);
    if (!open_ && place.layer != Place::kStored && place.layer != Place::kOpen)
      refuse(place.path, ECONNREFUSED);
    if (place.reached != place.real) return unix_address(place.real);
  } else if (open_ || family == AF_NETLINK || (family == AF_UNSPEC && call.number() == SYS_connect)) {
    return std::nullopt;  // The last one disconnects.
  } else if (family == AF_UNIX) {
    std::string name = address.substr(kPathOffset);
    std::ranges::replace(name, '\0', '@');
    const std::vector<ino_t> named = unix_sockets_named(name);
    if (named.empty()) fail(ECONNREFUSED);
    if (std::ranges::none_of(named, [&](ino_t one) { return own_.contains(one); }))
      refuse(name, ECONNREFUSED);
  } else {
    check_internet(call, address);
  }
  return std::nullopt;
}

Answer Network::reach(const Call& call, int address_index) {
  const std::optional<std::string> other =
      route(call, read_address(call.thread(), call.argument(address_index), call.integer(address_index + 1)));
  return other ? with_address(address_index, *other) : Answer::allow();
}

Answer Network::send_messages(const Call& call, uint64_t count) {
  const JobThread thread = call.thread();
  for (uint64_t i = 0; i < std::min<uint64_t>(count, IOV_MAX); ++i) {
    const auto message = thread.read<msghdr>(call.argument(1) + i * sizeof(mmsghdr));
    if (message.msg_name == nullptr || message.msg_namelen == 0) continue;
    const std::optional<std::string> other =
        route(call, read_address(thread, reinterpret_cast<uint64_t>(message.msg_name), message.msg_namelen));
    if (!other) continue;
    if (call.number() != SYS_sendmsg) return Answer::error(ENOSYS);  // Callers then send one at a time.
    return Answer::redirect([message, address = *other](Arguments& arguments, const Push& push) {
      msghdr changed = message;
      changed.msg_name = reinterpret_cast<void*>(push(address.data(), address.size()));
      changed.msg_namelen = static_cast<socklen_t>(address.size());
      arguments[1] = push(&changed, sizeof changed);
    });
  }
  return Answer::allow();
}

}  // namespace fastmon::guard
