// Carries the filter's descriptor from the job's first process to the guard.
#pragma once

#include <functional>

#include "estimate/guard/system.h"

namespace fastmon::guard {

// Construct it before the fork.
class Handover {
 public:
  Handover();

  // In the child. `install` filters the thread, and returns the descriptor or -1. False if it failed.
  bool send(const std::function<int()>& install);

  // Throws std::system_error with the child's error.
  Descriptor receive();

 private:
  Descriptor parent_, child_;
};

}  // namespace fastmon::guard
