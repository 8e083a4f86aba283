// The seccomp filter. A call that could reach beyond the job goes to the guard, or else does not exist.
#pragma once

#include "estimate/guard/call.h"

namespace fastmon::guard {

// Filters this thread and all that descend from it. Returns the descriptor on which the routes' calls arrive,
// or -1.
int install_filter(const Routes& routes);

// Takes from this thread, and from those it starts, root's right to configure the machine through a socket or
// a device. The filter cannot see into such messages.
void drop_administrator_rights();

}  // namespace fastmon::guard
