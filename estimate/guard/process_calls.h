// Keeps the job's signals, limits and priorities to its own processes.
#pragma once

#include "estimate/guard/call.h"
#include "estimate/guard/family.h"

namespace fastmon::guard {

class ProcessCalls {
 public:
  explicit ProcessCalls(const Family& family) : family_(family) {}

  void add_routes(Routes& routes);

  // Whether a signal for another's process was dropped.
  bool dropped_signal() const { return dropped_signal_; }

 private:
  Answer signal_one(pid_t target, int signal);
  Answer signal_any(const Call& call);
  Answer act_on(pid_t target) const;

  const Family& family_;
  bool dropped_signal_ = false;
};

// In the job's first process. The kernel would write a core file without a call.
void forbid_core_dumps();

}  // namespace fastmon::guard
