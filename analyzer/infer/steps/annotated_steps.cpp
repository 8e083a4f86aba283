#include "analyzer/infer/steps/annotated_steps.h"

#include <algorithm>
#include <utility>

#include "analyzer/infer/steps/interval.h"

namespace fastmon {

uint64_t AnnotatedSteps::end_of_span() const {
  uint64_t end = backlog_.end_event();
  while (end > backlog_.first_event() && backlog_.event(end - 1).time_ns > end_ns_) --end;
  return end;
}

void AnnotatedSteps::begin_step(int64_t start_ns, int64_t end_ns) {
  if (open_) {
    // One annotation inside another marks the same step twice.
    if (end_ns <= end_ns_) return;
    // A profiler's schedule can leave whole steps out between two that it records.
    const bool apart = start_ns - end_ns_ > (end_ns_ - start_ns_) / 2;
    end_step(apart ? end_of_span() : backlog_.end_event(), false);
    backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kPause, .interrupts = apart});
  } else {
    backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kStartup});
  }
  open_ = true;
  start_ns_ = start_ns;
  end_ns_ = end_ns;
}

void AnnotatedSteps::set_phases(uint64_t end_event, bool step_ends) {
  Marks marks = backlog_.marks();
  while (!marks.empty() && marks.back().event >= end_event) marks = marks.first(marks.size() - 1);
  const uint64_t base = backlog_.first_mark();
  matmuls_ += count_matmuls(marks);

  size_t backward = find_role(marks, Role::kBackward);
  const Opening opening(marks.first(backward), Opening::Start::kUnknown);
  // An update that no backward pass precedes here: the step was marked from the middle of the loop.
  size_t update_end = backward;
  while (update_end > 0 && marks[update_end - 1].role != Role::kUpdate) --update_end;
  if (update_end > 0) {
    backlog_.set_phase(backlog_.start_of(base + find_role(marks, Role::kUpdate)),
                       backlog_.end_of(base + update_end - 1), Phase::kOptimizer);
  }

  while (backward < marks.size()) {
    ++backward_passes_;
    const size_t begin = backward + 1;
    backward = find_role(marks, Role::kBackward, begin);
    const bool last = backward == marks.size();
    const IntervalParts interval = split_interval(marks.subspan(begin, backward - begin), opening, !last);
    if (interval.evidence == UpdateSign::kNone && !(last && step_ends)) continue;
    backlog_.set_phase(backlog_.end_of(base + begin - 1),
                       std::min(end_event, backlog_.start_of(base + begin + interval.pause)),
                       Phase::kOptimizer);
  }
}

void AnnotatedSteps::end_step(uint64_t end_event, bool last) {
  bool any_work = backlog_.mid_step();
  for (const Mark& mark : backlog_.marks()) any_work |= mark.event < end_event && mark.role != Role::kWait;
  if (!any_work) {
    const SegmentKind kind = last                   ? SegmentKind::kRest
                             : backlog_.steps() > 0 ? SegmentKind::kPause
                                                    : SegmentKind::kStartup;
    return backlog_.hand_over(end_event, {.kind = kind});
  }
  set_phases(end_event, true);
  // The profiler's last span is open until it stops, and may hold the beginning of a step or a stray launch.
  const bool partial =
      last && (2 * matmuls_ < usual_matmuls_ || (backward_passes_ == 0 && usual_backward_passes_ > 0));
  const bool stray = partial && matmuls_ == 0 && backward_passes_ == 0 && !backlog_.mid_step();
  backlog_.hand_over(end_event,
                     {.kind = stray ? SegmentKind::kRest : SegmentKind::kStep, .partial = partial && !stray});
  usual_backward_passes_ = std::exchange(backward_passes_, 0);
  usual_matmuls_ = std::exchange(matmuls_, 0);
}

void AnnotatedSteps::end_step_at(uint64_t end_event, bool partial) {
  set_phases(end_event, true);
  backlog_.hand_over(end_event, {.kind = SegmentKind::kStep, .partial = partial});
}

void AnnotatedSteps::make_room() {
  // Up to the last backward pass if that frees enough, so that an update is read in one piece.
  const uint64_t halfway = backlog_.first_event() + (backlog_.end_event() - backlog_.first_event() + 1) / 2;
  uint64_t end = halfway;
  for (const Mark& mark : backlog_.marks()) {
    if (mark.role == Role::kBackward) end = std::max(end, mark.event);
  }
  set_phases(end, false);
  backlog_.hand_over(end, {.kind = SegmentKind::kStep, .unfinished = true});
}

void AnnotatedSteps::flush() {
  if (std::exchange(open_, false)) end_step(end_of_span(), true);
  backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kRest});
}

}  // namespace fastmon
