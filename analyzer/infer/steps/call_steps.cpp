#include "analyzer/infer/steps/call_steps.h"

#include <algorithm>
#include <vector>

namespace fastmon {
namespace {

// The mark after the first `count` calls from `from` on.
uint64_t skip_calls(const Backlog& backlog, uint64_t from, int64_t count) {
  for (from = std::max(from, backlog.first_mark()); count > 0 && from < backlog.end_mark(); ++from)
    count -= is_wrapped_call(backlog.mark(from));
  return from;
}

}  // namespace

CallSteps::CallSteps(Backlog& backlog)
    : backlog_(backlog),
      usual_(backlog.usual_calls()),
      scanned_(backlog.first_mark()),
      passes_(backlog.open_calls().passes),
      interval_begin_(scanned_) {}

void CallSteps::advance() { usual_.passes > 0 ? cut_by_passes(false) : cut_by_repetition(false); }

// Between two steps lie the calls after one's last backward pass, a pause, and those before the next's first.
void CallSteps::cut_by_passes(bool stream_ends) {
  for (scanned_ = std::max(scanned_, backlog_.first_mark()); scanned_ < backlog_.end_mark(); ++scanned_) {
    const Mark& mark = backlog_.mark(scanned_);
    if (!is_wrapped_call(mark)) continue;
    if (mark.role != Role::kBackward) {
      ++matmuls_;
      continue;
    }
    if (matmuls_ > 0 && passes_ >= usual_.passes) {
      const uint64_t end = skip_calls(backlog_, interval_begin_, std::min(usual_.trailing, matmuls_ - 1));
      backlog_.set_phase(backlog_.start_of(interval_begin_), backlog_.start_of(end), Phase::kOptimizer);
      backlog_.hand_over(backlog_.start_of(end), {.kind = SegmentKind::kStep});
      passes_ = 0;
    }
    // Fewer extra calls than a forward pass has are this pass's own, as when more experts run.
    if (passes_ == 0) {
      const int64_t extra =
          std::ranges::count_if(backlog_.marks(0, scanned_), is_wrapped_call) - usual_.leading;
      if (extra > 0 && extra >= usual_.leading)
        backlog_.hand_over(backlog_.start_of(skip_calls(backlog_, 0, extra)), {.kind = SegmentKind::kPause});
    }
    passes_ += matmuls_ > 0 || passes_ == 0;
    matmuls_ = 0;
    interval_begin_ = scanned_ + 1;
  }
  if (!stream_ends || passes_ == 0) return;
  const uint64_t end = skip_calls(backlog_, interval_begin_, usual_.trailing);
  backlog_.hand_over(backlog_.end_of(end - 1),
                     {.kind = SegmentKind::kStep, .partial = passes_ < usual_.passes});
}

void CallSteps::cut_by_repetition(bool stream_ends) {
  const std::vector<uint32_t>& usual = usual_.tokens;
  if (usual.empty() || backlog_.end_mark() < next_search_) return;
  std::vector<uint64_t> marks;
  std::vector<uint32_t> tokens;
  for (uint64_t at = backlog_.first_mark(); at < backlog_.end_mark(); ++at) {
    if (!is_wrapped_call(backlog_.mark(at))) continue;
    marks.push_back(at);
    tokens.push_back(backlog_.mark(at).token);
  }
  auto rest = tokens.begin();
  for (auto step = rest;
       (step = std::search(rest, tokens.end(), usual.begin(), usual.end())) != tokens.end();) {
    const auto first = static_cast<size_t>(step - tokens.begin()), end = first + usual.size();
    // The step's last frees are known only once the next call has come.
    if (end == tokens.size() && !stream_ends) break;
    if (step != rest) backlog_.hand_over(backlog_.start_of(marks[first]), {.kind = SegmentKind::kPause});
    backlog_.hand_over(backlog_.start_of(marks[end - 1] + 1),
                       {.kind = SegmentKind::kStep, .repetition = true});
    rest = step + std::ssize(usual);
  }
  // Searching at growing distances keeps the cost linear.
  next_search_ =
      backlog_.end_mark() + std::max(static_cast<size_t>(tokens.end() - rest), usual.size()) / 2 + 1;
}

void CallSteps::make_room() {
  const uint64_t halfway = backlog_.first_event() + (backlog_.end_event() - backlog_.first_event() + 1) / 2;
  if (passes_ == 0) return backlog_.hand_over(halfway, {.kind = SegmentKind::kPause});
  if (passes_ < usual_.passes || matmuls_ <= usual_.trailing)
    return backlog_.hand_over(halfway, {.kind = SegmentKind::kStep, .unfinished = true});
  backlog_.hand_over(backlog_.start_of(skip_calls(backlog_, interval_begin_, usual_.trailing)),
                     {.kind = SegmentKind::kStep});
  passes_ = 0;
}

void CallSteps::flush() {
  next_search_ = 0;
  usual_.passes > 0 ? cut_by_passes(true) : cut_by_repetition(true);
  backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kRest});
}

}  // namespace fastmon
