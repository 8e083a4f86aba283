// Cuts one rank's host events into segments.
#pragma once

#include <string>
#include <vector>

#include "analyzer/infer/kernels/kernel_table.h"
#include "analyzer/infer/steps/segment.h"

namespace fastmon {

class StepFinder {
 public:
  StepFinder(const KernelTable&, Source, SegmentSink& sink) : sink_(sink) {}

  void add(Event&& event) {
    const auto* span = event.as<Annotation>();
    const bool step = span != nullptr && span->kind == AnnotationKind::kStep;
    if (step || (updated_ && event.as<Gemm>() && event.phase != Phase::kBackward && !annotated_)) {
      flush();
      kind_ = SegmentKind::kStep;
    }
    annotated_ |= step;
    updated_ |= event.phase == Phase::kBackward;
    events_.push_back(std::move(event));
  }
  void make_room() {}
  void flush() {
    if (!events_.empty()) sink_.take({updated_ ? SegmentKind::kStep : kind_, events_});
    events_.clear();
    updated_ = false;
  }
  bool wants_operands() const { return false; }
  std::string method() const { return annotated_ ? "profiler annotations" : "backward passes"; }
  std::vector<Notice> notices() const { return {}; }

 private:
  SegmentSink& sink_;
  std::vector<Event> events_;
  SegmentKind kind_ = SegmentKind::kStartup;
  bool annotated_ = false, updated_ = false;
};

}  // namespace fastmon
