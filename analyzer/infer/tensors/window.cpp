#include "analyzer/infer/tensors/window.h"

#include <iterator>

namespace fastmon {
namespace {

constexpr size_t kMostWindowBytes = 10 << 20;

}  // namespace

void Window::add_block(std::vector<Event>&& events) {
  if (events_.size() + events.size() > events_.capacity()) {
    events_.erase(events_.begin(), events_.begin() + static_cast<std::ptrdiff_t>(first_));
    first_ = 0;
    // Growing by doubling would hold two copies at once. Pages that are never touched cost nothing.
    constexpr size_t kSmall = 4096, kLargestBlock = 1 << 15;
    if (events_.size() + events.size() > kSmall)
      events_.reserve(kMostWindowBytes / sizeof(Event) + kLargestBlock);
  }
  BlockSize& size = blocks_.emplace_back(events.size(), events.size() * sizeof(Event));
  for (const Event& event : events) {
    if (const auto* operands = event.as<Operands>())
      size.bytes += operands->tensors.capacity() * sizeof(Operand);
  }
  bytes_ += size.bytes;
  events_.insert(events_.end(), std::make_move_iterator(events.begin()),
                 std::make_move_iterator(events.end()));
}

bool Window::is_full() const { return bytes_ >= kMostWindowBytes; }

size_t Window::older_half() const {
  size_t blocks = 0;
  for (size_t bytes = 0; 2 * bytes < bytes_; ++blocks) bytes += blocks_[blocks].bytes;
  return blocks;
}

std::span<const Event> Window::oldest(std::span<const Phase> phases, bool in_step) {
  size_t end = first_;
  for (size_t block = 0; block < phases.size(); ++block) {
    for (Event& event : std::span(events_).subspan(end, in_step ? blocks_[block].events : 0)) {
      if (event.phase == Phase::kUnknown) event.phase = phases[block];
    }
    end += blocks_[block].events;
  }
  return events().first(end - first_);
}

void Window::drop_oldest(size_t blocks) {
  for (; blocks > 0; --blocks, blocks_.pop_front()) {
    first_ += blocks_.front().events;
    bytes_ -= blocks_.front().bytes;
  }
  if (2 * first_ < events_.size()) return;
  events_.erase(events_.begin(), events_.begin() + static_cast<std::ptrdiff_t>(first_));
  first_ = 0;
}

}  // namespace fastmon
