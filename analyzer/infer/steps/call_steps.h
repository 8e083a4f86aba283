// Goes on cutting steps once kernels are no longer seen. The library calls that remain do not show an update,
// so a step is as many of them as the steps before had.
#pragma once

#include <cstdint>

#include "analyzer/infer/steps/backlog.h"

namespace fastmon {

class CallSteps {
 public:
  // The backlog has handed over at least one step.
  explicit CallSteps(Backlog& backlog);

  void advance();
  void make_room();
  void flush();

 private:
  void cut_by_passes(bool stream_ends);
  void cut_by_repetition(bool stream_ends);

  Backlog& backlog_;
  StepCalls usual_;
  uint64_t scanned_;
  int64_t passes_;            // Backward passes in the open step.
  int64_t matmuls_ = 0;       // Since the latest of them.
  uint64_t interval_begin_;   // The mark after it.
  uint64_t next_search_ = 0;  // No whole repetition can end before this mark.
};

}  // namespace fastmon
