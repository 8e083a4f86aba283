#include "analyzer/infer/steps/step_finder.h"

#include <utility>

namespace fastmon {

void StepFinder::add(Event&& event) {
  if (by_calls_) {
    backlog_.add(std::move(event));
    if (!flushed_) by_calls_->advance();
    if (backlog_.full()) make_room();
    return;
  }
  if (declared_) {
    declared_->add(std::move(event));
    if (backlog_.full()) make_room();
    return;
  }
  if (const auto* span = event.as<Annotation>(); span && span->kind == AnnotationKind::kStep && !flushed_) {
    if (!annotated_) {
      if (training_ && backlog_.steps() > 0) training_->flush();
      backlog_.marker().watch().stop();
      annotated_.emplace(backlog_);
    }
    annotated_->begin_step(event.time_ns, span->end_ns);
  } else if (const auto* launch = event.as<Launch>(); launch != nullptr && !call_seen_) {
    // Work that was launched before the trace began is the end of a step that it does not hold.
    call_seen_ = launch->call_seen;
    unseen_calls_ |= !launch->call_seen;
    if (call_seen_ && unseen_calls_ && !annotated_ && !training_) {
      uint64_t end = backlog_.end_event();
      while (end > backlog_.first_event() && !backlog_.event(end - 1).as<Launch>()) --end;
      backlog_.hand_over(end, {.kind = SegmentKind::kStartup});
    }
  }

  const uint64_t known_marks = backlog_.end_mark();
  backlog_.add(std::move(event));
  if (!annotated_ && !flushed_ && backlog_.end_mark() > known_marks) add_marks(known_marks);
  if (backlog_.full()) make_room();
}

void StepFinder::add_marks(uint64_t from) {
  for (uint64_t at = from; at < backlog_.end_mark(); ++at) {
    if (at < backlog_.first_mark() || backlog_.mark(at).role != Role::kBackward) continue;
    if (training_) {
      training_->add_backward(at);
    } else {
      training_.emplace(backlog_, at, from_start_, repeated_.clipped());
    }
  }
  if (!training_ && !backlog_.marks().empty()) repeated_.advance();
}

// Where no step is known yet, the calls must do as all the evidence there is.
void StepFinder::lose_launches() {
  if (flushed_ || by_calls_) return;
  const uint64_t known_marks = backlog_.end_mark();
  backlog_.lose_launches();
  if (training_) training_->release_held_update();
  if (!training_ && !declared_) repeated_.decide();
  if (backlog_.steps() > 0) {
    by_calls_.emplace(backlog_).advance();
  } else if (!declared_) {
    add_marks(known_marks);
  }
}

void StepFinder::make_room() {
  if (backlog_.first_event() == backlog_.end_event()) return;
  if (flushed_) return flush();
  if (by_calls_) return by_calls_->make_room();
  if (declared_) return declared_->make_room();
  if (annotated_) return annotated_->make_room();
  if (training_) return training_->make_room();
  repeated_.make_room();
}

void StepFinder::flush() {
  if (std::exchange(flushed_, true))
    return backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kRest});
  if (by_calls_) return by_calls_->flush();
  if (declared_) return declared_->flush();
  if (annotated_) return annotated_->flush();
  if (training_) return training_->flush();
  repeated_.flush();
}

bool StepFinder::wants_operands() const { return training_ && training_->wants_operands(); }

std::string StepFinder::method() const {
  if (declared_) return declared_->method();
  if (backlog_.steps() == 0) {
    if (annotated_) return "the profiler's steps hold no GPU work";
    if (training_) return "cannot tell: the trace holds less than one step";
    return "cannot tell: no backward pass, and no whole pass of the work repeats";
  }
  if (annotated_) return "the profiler's step annotations";
  if (!training_) {
    const bool updates = repeated_.period() && repeated_.period()->updates;
    return updates ? "repetition of the work, up to each optimizer kernel" : "repetition of the work";
  }
  switch (training_->evidence()) {
    case UpdateSign::kNamed:
    case UpdateSign::kOwnMatmuls:
      return "optimizer work after backward passes";
    case UpdateSign::kWeightsWritten:
      return "writes to the weights after backward passes";
    default:
      return training_->found_updates() ? "recurring work after backward passes"
                                        : "one step for each backward pass, as no update was seen";
  }
}

std::vector<Notice> StepFinder::notices() const {
  if (annotated_ || !training_ || training_->found_updates() || backlog_.steps() == 0) return {};
  return {
      {"no_update_seen",
       "No update of the weights was seen, so each forward and backward pass counts as a step. If the job "
       "accumulates gradients, its steps are longer than those shown."}};
}

}  // namespace fastmon
