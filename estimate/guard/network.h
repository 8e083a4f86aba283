// Lets the job reach only the sockets that it has bound itself.
#pragma once

#include <set>

#include "estimate/guard/call.h"
#include "estimate/guard/overlay.h"
#include "estimate/guard/system.h"

namespace fastmon::guard {

class Network {
 public:
  // Where it is `open`, only the Unix sockets in the overlay need the guard.
  Network(Overlay& overlay, bool open);

  void add_routes(Routes& routes);

  // What the job was kept from, in order, each once.
  const std::vector<std::string>& refused() const { return refused_; }
  int64_t refusals() const { return refusals_; }

 private:
  Answer make_socket(const Call& call) const;
  Answer bind(const Call& call);
  Answer reach(const Call& call, int address_index);
  Answer send_messages(const Call& call, uint64_t count);

  // Throws unless the job may reach that address. Gives another, if the kernel would not find it by this one.
  std::optional<std::string> route(const Call& call, const std::string& address);
  void check_internet(const Call& call, const std::string& address);
  std::string unix_address(const std::string& real);
  void adopt(const Call& call);
  [[noreturn]] void refuse(const std::string& what, int error);

  Overlay& overlay_;
  const bool open_;
  std::set<ino_t> own_;                  // The job's sockets.
  std::map<ino_t, Descriptor> folders_;  // That shorten its Unix sockets' paths.
  std::vector<std::string> refused_;
  std::atomic<int64_t> refusals_ = 0;
};

}  // namespace fastmon::guard
