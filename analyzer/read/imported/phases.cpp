#include "analyzer/read/imported/phases.h"

#include <algorithm>

namespace fastmon {
namespace {

void append(std::vector<Interval>& intervals, const Interval& next) {
  if (intervals.empty() || next.start_ns > intervals.back().end_ns) {
    intervals.push_back(next);
  } else {
    intervals.back().end_ns = std::max(intervals.back().end_ns, next.end_ns);
  }
}

// The last interval to start by then, or null.
const Interval* latest(const std::vector<Interval>& intervals, int64_t time_ns) {
  const auto after = std::ranges::upper_bound(intervals, time_ns, {}, &Interval::start_ns);
  return after == intervals.begin() ? nullptr : &after[-1];
}

bool covers(const std::vector<Interval>& intervals, int64_t time_ns) {
  const Interval* interval = latest(intervals, time_ns);
  return interval && time_ns <= interval->end_ns;
}

}  // namespace

Phases::Phases(const Recording& recording, const std::vector<Submission>& submissions) {
  std::vector<Interval> any_backward;
  for (const OpSpan& span : recording.spans) {
    const Op& op = recording.ops[span.op];
    const auto* node = std::get_if<BackwardOp>(&op);
    if (node && node->of_matmul) append(threads_[span.thread].matmul_gradients, span);
    if (node || std::holds_alternative<Gradient>(op)) {
      append(threads_[span.thread].backward, span);
      append(any_backward, span);
    } else if (const auto* mark = std::get_if<Annotation>(&op);
               mark && mark->kind == AnnotationKind::kOptimizer) {
      append(threads_[span.thread].optimizer, span);
    }
  }

  // Given a closure, as Lightning does, Optimizer.step runs the forward and backward passes first.
  for (auto& [id, thread] : threads_) {
    for (Interval& step : thread.optimizer) {
      const Interval* backward = latest(any_backward, step.end_ns);
      if (backward && backward->start_ns > step.start_ns)
        step.start_ns = std::min(backward->end_ns, step.end_ns);
    }
  }

  // Autograd's own threads also work between its nodes, as when DDP finishes its buckets.
  std::unordered_map<uint32_t, int64_t> lead;
  for (const Submission& submission : submissions) {
    lead[submission.thread] += at(submission.thread, submission.time_ns) == Phase::kBackward ? 1 : -1;
  }
  for (auto& [id, thread] : threads_) {
    thread.only_backward = lead[id] > 0 && lead.size() > 1 && id != recording.process.pid;
  }
}

bool Phases::in_matmul_gradient(uint32_t thread, int64_t time_ns) const {
  const auto found = threads_.find(thread);
  return found != threads_.end() && covers(found->second.matmul_gradients, time_ns);
}

Phase Phases::at(uint32_t thread, int64_t time_ns) const {
  const auto found = threads_.find(thread);
  if (found == threads_.end()) return Phase::kUnknown;
  if (covers(found->second.optimizer, time_ns)) return Phase::kOptimizer;
  if (found->second.only_backward || covers(found->second.backward, time_ns)) return Phase::kBackward;
  return Phase::kUnknown;
}

}  // namespace fastmon
