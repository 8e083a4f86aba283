#include "analyzer/infer/steps/backlog.h"

#include <algorithm>
#include <utility>

namespace fastmon {
namespace {

constexpr size_t kMostBytes = 12 << 20;

size_t bytes_held(const Event& event) {
  const auto* operands = event.as<Operands>();
  return sizeof(Event) + (operands == nullptr ? 0 : operands->tensors.capacity() * sizeof(Operand));
}

bool is_call(const Event& event) {
  return event.as<Gemm>() || event.as<Convolution>() || event.as<Attention>() || event.as<Collective>();
}

bool allocates(const Event& event) {
  const auto* block = event.as<TensorMemory>();
  return block != nullptr && block->bytes > 0;
}

}  // namespace

void Backlog::add(Event&& event) {
  // Growing by doubling would hold two copies at once. Pages that are never touched cost nothing.
  constexpr size_t kSmall = 4096;
  if (events_->size() == events_->capacity() && events_->size() >= kSmall) {
    compact();
    events_->reserve(kMostBytes / sizeof(Event) + kSmall);
  }
  bytes_ += bytes_held(event);
  marker_.add(event, end_event(), marks_);
  events_->push_back(std::move(event));
}

bool Backlog::full() const { return bytes_ >= kMostBytes; }

Marks Backlog::marks(uint64_t from, uint64_t to) const {
  from = std::clamp(from, first_mark(), end_mark());
  return Marks(marks_).subspan(from - marks_before_, std::clamp(to, from, end_mark()) - from);
}

uint64_t Backlog::start_of(uint64_t number, size_t most_allocations) const {
  if (number >= end_mark()) return end_event();
  if (number < first_mark()) return first_event();
  const uint64_t earliest = number > first_mark() ? mark(number - 1).event + 1 : first_event();
  uint64_t start = std::max(mark(number).event, first_event());
  bool adjacent = true;
  for (uint64_t at = start; at > earliest; --at) {
    const Event& before = event(at - 1);
    const auto* span = before.as<Annotation>();
    if (span != nullptr && span->kind == AnnotationKind::kDataLoader) return at - 1;
    if (allocates(before)) {
      adjacent = adjacent && most_allocations-- > 0;
    } else {
      adjacent = adjacent && (is_call(before) || before.as<DeviceMemory>() || before.as<Communicator>());
    }
    if (adjacent) start = at - 1;
  }
  return start;
}

uint64_t Backlog::end_of(uint64_t number) const {
  if (number < first_mark()) return first_event();
  const uint64_t latest = start_of(number + 1);
  uint64_t end = mark(number).event + 1;
  for (uint64_t at = std::max(end, first_event()); at < latest; ++at) {
    if (event(at).as<Launch>() || event(at).as<Operands>()) end = at + 1;
  }
  return end;
}

void Backlog::set_phase(uint64_t from_event, uint64_t to_event, Phase phase) {
  for (uint64_t at = std::max(from_event, first_event()); at < std::min(to_event, end_event()); ++at) {
    Phase& its_phase = (*events_)[at - events_before_].phase;
    if (its_phase != Phase::kBackward) its_phase = phase;
  }
}

void Backlog::hand_over(uint64_t to_event, Segment segment) {
  const bool is_step = segment.kind == SegmentKind::kStep;
  const size_t count = std::clamp(to_event, first_event(), end_event()) - first_event();
  const bool ends_step = is_step && mid_step_ && !segment.unfinished;
  if (count == 0 && !ends_step && !segment.interrupts) return;

  const std::span<Event> events = std::span(*events_).subspan(events_gone_, count);
  for (Event& event : events) {
    if (is_step && event.phase == Phase::kUnknown) event.phase = Phase::kForward;
  }
  segment.events = events;
  mid_step_ = segment.unfinished;
  steps_ += is_step && !segment.unfinished;
  sink_.take(segment);

  for (const Event& event : events) bytes_ -= bytes_held(event);
  events_gone_ += count;
  for (; marks_gone_ < marks_.size() && marks_[marks_gone_].event < first_event(); ++marks_gone_) {
    if (is_step) open_calls_.add(marks_[marks_gone_]);
  }
  if (is_step && !segment.unfinished) end_calls();
  if (events_.borrowed()) return;
  for (Event& event : events) {
    if (event.as<Operands>()) event.what = Launch{};
  }
  if (2 * events_gone_ >= events_->size()) compact();
}

void Backlog::end_calls() {
  if (open_calls_ == latest_calls_) {
    usual_calls_ = open_calls_;
    calls_settled_ = true;
  }
  latest_calls_ = std::exchange(open_calls_, {});
}

void Backlog::compact() {
  events_->erase(events_->begin(), events_->begin() + static_cast<std::ptrdiff_t>(events_gone_));
  marks_.erase(marks_.begin(), marks_.begin() + static_cast<std::ptrdiff_t>(marks_gone_));
  events_before_ += std::exchange(events_gone_, 0);
  marks_before_ += std::exchange(marks_gone_, 0);
}

}  // namespace fastmon
