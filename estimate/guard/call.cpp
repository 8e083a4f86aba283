#include "estimate/guard/call.h"

#include <fcntl.h>
#include <sys/ioctl.h>

#include "estimate/guard/system.h"

namespace fastmon::guard {

int Call::give(int descriptor, bool close_on_exec, int as) const {
  seccomp_notif_addfd gift{.id = request_.id,
                           .flags = as < 0 ? 0 : static_cast<uint32_t>(SECCOMP_ADDFD_FLAG_SETFD),
                           .srcfd = static_cast<uint32_t>(descriptor),
                           .newfd = static_cast<uint32_t>(std::max(as, 0)),
                           .newfd_flags = close_on_exec ? static_cast<uint32_t>(O_CLOEXEC) : 0};
  return checked(ioctl(listener_, SECCOMP_IOCTL_NOTIF_ADDFD, &gift));
}

void Call::allow() const {
  seccomp_notif_resp response{.id = request_.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
  ioctl(listener_, SECCOMP_IOCTL_NOTIF_SEND, &response);
}

void Call::finish(int64_t result) const {
  seccomp_notif_resp response{.id = request_.id,
                              .val = std::max<int64_t>(result, 0),
                              .error = static_cast<int32_t>(std::min<int64_t>(result, 0))};
  ioctl(listener_, SECCOMP_IOCTL_NOTIF_SEND, &response);
}

}  // namespace fastmon::guard
