#include "estimate/guard/handover.h"

#include <sys/socket.h>

#include <cstring>
#include <future>

namespace fastmon::guard {
namespace {

// The descriptor, or else the reason why there is none.
struct HandoverMessage {
  int error = 0;
  iovec data{&error, sizeof error};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

// A negative `listener` is an error's number.
void send_listener(int socket, int listener) {
  HandoverMessage handover{.error = listener < 0 ? -listener : 0};
  cmsghdr* header = CMSG_FIRSTHDR(&handover.message);
  header->cmsg_len = CMSG_LEN(sizeof listener);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &listener, sizeof listener);
  if (listener < 0) handover.message.msg_controllen = 0;
  sendmsg(socket, &handover.message, MSG_NOSIGNAL);
}

}  // namespace

Handover::Handover() {
  int sockets[2];
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets));
  parent_ = Descriptor(sockets[0]);
  child_ = Descriptor(sockets[1]);
}

// A filtered thread's message would wait for the guard, so one that was started earlier sends it.
bool Handover::send(const std::function<int()>& install) {
  std::promise<int> installed;
  std::thread sender(
      [&, listener = installed.get_future()]() mutable { send_listener(child_.get(), listener.get()); });
  const Descriptor listener(install());
  installed.set_value(listener.get() < 0 ? -errno : listener.get());
  sender.join();
  return listener.get() >= 0;
}

Descriptor Handover::receive() {
  child_ = Descriptor();
  HandoverMessage handover{.error = ESRCH};
  TEMP_FAILURE_RETRY(recvmsg(parent_.get(), &handover.message, MSG_CMSG_CLOEXEC));
  const cmsghdr* header = CMSG_FIRSTHDR(&handover.message);
  if (handover.error != 0 || header == nullptr) fail(handover.error != 0 ? handover.error : EMFILE);
  int listener = -1;
  std::memcpy(&listener, CMSG_DATA(header), sizeof listener);
  return Descriptor(listener);
}

}  // namespace fastmon::guard
