// The events that wait for a decision on where their step ends, with their marks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "analyzer/infer/steps/borrowable_events.h"
#include "analyzer/infer/steps/marks.h"
#include "analyzer/infer/steps/segment.h"
#include "analyzer/infer/steps/step_calls.h"

namespace fastmon {

// Events and marks go by their numbers since the start of the trace, which a hand-over does not change.
class Backlog {
 public:
  Backlog(const KernelTable& kernels, SegmentSink& sink) : marker_(kernels), sink_(sink) {}

  void add(Event&& event);
  bool full() const;

  uint64_t first_event() const { return events_before_ + events_gone_; }
  uint64_t end_event() const { return events_before_ + events_->size(); }
  const Event& event(uint64_t number) const { return (*events_)[number - events_before_]; }

  uint64_t first_mark() const { return marks_before_ + marks_gone_; }
  uint64_t end_mark() const { return marks_before_ + marks_.size(); }
  const Mark& mark(uint64_t number) const { return marks_[number - marks_before_]; }

  // Those of the range that are still here.
  Marks marks(uint64_t from, uint64_t to) const;
  Marks marks() const { return marks(first_mark(), end_mark()); }

  // The event with which a mark's work begins: its data loader, or the allocation of its results. The frees
  // before those end the work before it. Past the last mark, the end.
  uint64_t start_of(uint64_t mark, size_t most_allocations = SIZE_MAX) const;

  // The event after a mark's launches.
  uint64_t end_of(uint64_t mark) const;

  // The backward thread's events keep their phase.
  void set_phase(uint64_t from_event, uint64_t to_event, Phase phase);

  // Gives the sink the events before `to_event`. In a step, those without a phase are the forward pass.
  void hand_over(uint64_t to_event, Segment segment);

  // Whether the last segment was a step's unfinished piece.
  bool mid_step() const { return mid_step_; }
  int64_t steps() const { return steps_; }

  // Of the latest step that was like the one before it, and of what has been handed over of the open step.
  const StepCalls& usual_calls() const { return calls_settled_ ? usual_calls_ : latest_calls_; }
  const StepCalls& open_calls() const { return open_calls_; }

  void lose_launches() { marker_.lose_launches(marks_); }

  Marker& marker() { return marker_; }
  const Marker& marker() const { return marker_; }

 private:
  void end_calls();
  void compact();

  Marker marker_;
  SegmentSink& sink_;
  BorrowableEvents events_;
  std::vector<Mark> marks_;
  uint64_t events_before_ = 0, marks_before_ = 0;  // No longer in the vectors.
  size_t events_gone_ = 0, marks_gone_ = 0;        // Still there, and handed over.
  size_t bytes_ = 0;
  int64_t steps_ = 0;
  StepCalls open_calls_, latest_calls_, usual_calls_;
  bool mid_step_ = false, calls_settled_ = false;
};

}  // namespace fastmon
