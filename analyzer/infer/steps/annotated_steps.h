// Cuts steps where a profiler marked them.
#pragma once

#include <cstdint>

#include "analyzer/infer/steps/backlog.h"

namespace fastmon {

class AnnotatedSteps {
 public:
  explicit AnnotatedSteps(Backlog& backlog) : backlog_(backlog) {}

  // A step's annotation comes next.
  void begin_step(int64_t start_ns, int64_t end_ns);

  // For steps that the user declared, which have no annotation.
  void end_step_at(uint64_t end_event, bool partial);

  void make_room();
  void flush();

 private:
  void set_phases(uint64_t end_event, bool step_ends);
  void end_step(uint64_t end_event, bool last);
  uint64_t end_of_span() const;

  Backlog& backlog_;
  bool open_ = false;
  int64_t start_ns_ = 0, end_ns_ = 0;
  int64_t backward_passes_ = 0, matmuls_ = 0;  // Of the open step.
  int64_t usual_backward_passes_ = 0, usual_matmuls_ = 0;
};

}  // namespace fastmon
