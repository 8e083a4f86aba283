// Gives the job System V segments, semaphores and queues of its own, as an IPC namespace would.
#pragma once

#include <sys/types.h>

#include <map>

#include "estimate/guard/call.h"

namespace fastmon::guard {

class IpcObjects {
 public:
  IpcObjects() = default;
  IpcObjects(const IpcObjects&) = delete;
  ~IpcObjects();  // Removes those that the job has left.

  void add_routes(Routes& routes);

 private:
  struct Object {
    key_t key;  // The job's. The kernel knows none.
    bool removed = false;
  };

  Answer get(const Call& call, int flags_index);
  Answer use(const Call& call, int getter, int command_index);

  std::map<int, std::map<int, Object>> objects_;  // By the call that makes that kind, and by id.
};

}  // namespace fastmon::guard
