// Finds steps by repetition alone, where no backward thread shows the passes: inference, replays of graphs
// whose capture was not seen, and trainers without autograd.
#pragma once

#include <cstdint>
#include <optional>

#include "analyzer/infer/steps/backlog.h"
#include "analyzer/infer/steps/period.h"

namespace fastmon {

class RepeatedSteps {
 public:
  RepeatedSteps(Backlog& backlog, bool from_start) : backlog_(backlog), from_start_(from_start) {}

  // Call when the backlog has new marks.
  void advance();
  void make_room();
  // Takes the best period in the work so far, if it has none yet.
  void decide();
  void flush();

  const std::optional<Period>& period() const { return period_; }

  // Whether matmuls went out as start-up for want of room.
  bool clipped() const { return clipped_; }

 private:
  void search(bool must_decide);
  void cut_steps(bool stream_ends);
  void cut_step(uint64_t end);
  void set_phases(uint64_t end_mark, uint64_t end_event);

  Backlog& backlog_;
  const bool from_start_;
  std::optional<Period> period_;
  uint64_t scanned_ = 0, next_search_ = 0;
  std::optional<int64_t> first_matmul_ns_;
  bool clipped_ = false, patience_ended_ = false;
};

}  // namespace fastmon
