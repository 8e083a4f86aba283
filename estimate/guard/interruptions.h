// Keeps a signal from failing a call only because that call was waiting for the guard.
//
// The kernel ends such a wait with EINTR unless the signal's handler restarts calls. So every handler is made
// to restart them. When one that had not asked for this returns, the restart is taken back if the call is one
// that blocks without the guard too, such as a read from a pipe.
#pragma once

#include "estimate/guard/call.h"
#include "estimate/guard/overlay.h"

namespace fastmon::guard {

void add_interruption_routes(Routes& routes, Overlay& overlay);

}  // namespace fastmon::guard
