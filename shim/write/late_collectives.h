// NCCL's profiler plugin learns of a kernel's collectives only after its launch, and a trace has them before.
// So the launch of an NCCL kernel that no wrapper accounts for waits here for what its thread does next.
//
// The plugin's collectives come without a call, and one without a communicator ends them.
#pragma once

#include <cstdint>
#include <unordered_set>
#include <vector>

#include "fastmon/events.h"

namespace fastmon::shim {

class LateCollectives final : public EventSink {
 public:
  explicit LateCollectives(EventSink& sink) : sink_(sink) {}

  void begin(const ProcessInfo& process) override { sink_.begin(process); }
  void add(Event&& event) override;
  void flush();

 private:
  bool may_be_late(const Launch& launch) const;
  [[gnu::noinline]] void reorder(Event&& event);
  template <typename Predicate>
  void release(Predicate is_due);
  void pass_on(Event&& event);

  EventSink& sink_;
  std::unordered_set<KernelId> nccl_kernels_;
  std::vector<Event> held_;  // At most one launch for each thread.
  int64_t time_ns_ = 0;
};

}  // namespace fastmon::shim
