// Has a thread of the job repeat its call with other arguments.
//
// The guard can open or delete a file for the job, but only the thread itself can enter a folder, execute a
// program or bind a socket, and seccomp cannot change arguments. So the thread is traced for that one call.
#pragma once

#include <future>
#include <list>

#include "estimate/guard/call.h"

namespace fastmon::guard {

class Redirects {
 public:
  // Answers the call. The new one may block, as on a named pipe, so it is followed on a thread of its own.
  void start(const Call& call, Rewrite rewrite);

  // Whether a call has failed because the kernel forbade the tracing.
  bool refused() const { return refused_; }

 private:
  std::atomic<bool> refused_ = false;
  std::list<std::future<void>> running_;  // Their end waits for them, so the job must be dead by then.
};

}  // namespace fastmon::guard
