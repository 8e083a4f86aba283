// Cuts one rank's host events into segments, by the best evidence that the trace offers: a profiler's
// annotations, else the backward thread, else repetition.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzer/infer/steps/annotated_steps.h"
#include "analyzer/infer/steps/backlog.h"
#include "analyzer/infer/steps/call_steps.h"
#include "analyzer/infer/steps/declared_steps.h"
#include "analyzer/infer/steps/repeated_steps.h"
#include "analyzer/infer/steps/training_steps.h"

namespace fastmon {

class StepFinder {
 public:
  StepFinder(const KernelTable& kernels, Source source, SegmentSink& sink,
             const std::string& step_kernel = {})
      : from_start_(source == Source::kShim), backlog_(kernels, sink), repeated_(backlog_, from_start_) {
    if (!step_kernel.empty()) declared_.emplace(backlog_, kernels, step_kernel, from_start_);
  }

  void add(Event&& event);

  // Only library calls come from here on.
  void lose_launches();

  // Hands some events over before their step is known to have ended.
  void make_room();

  // Hands over all events, as at the end of the stream.
  void flush();

  bool wants_operands() const;
  const Backlog& backlog() const { return backlog_; }

  // How the steps were found, or why none were.
  std::string method() const;
  std::vector<Notice> notices() const;

 private:
  void add_marks(uint64_t from);

  const bool from_start_;
  Backlog backlog_;
  std::optional<CallSteps> by_calls_;      // Takes over from all the others.
  std::optional<DeclaredSteps> declared_;  // Goes before all evidence.
  std::optional<AnnotatedSteps> annotated_;
  std::optional<TrainingSteps> training_;
  RepeatedSteps repeated_;
  bool call_seen_ = false, unseen_calls_ = false;
  bool flushed_ = false;
};

}  // namespace fastmon
