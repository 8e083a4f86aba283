// The raw events of the latest blocks. Weights and memory categories come from following each tensor through
// a step, so these wait until the step finder has said which step and phase they belong to.
#pragma once

#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "fastmon/events.h"

namespace fastmon {

class Window {
 public:
  void add_block(std::vector<Event>&& events);

  bool is_full() const;

  // How many of the oldest blocks hold half of the memory.
  size_t older_half() const;

  std::span<const Event> events() const { return std::span(events_).subspan(first_); }

  // The events of the oldest blocks, one for each of `phases`. In a step, those without a phase get it.
  std::span<const Event> oldest(std::span<const Phase> phases, bool in_step);
  void drop_oldest(size_t blocks);

 private:
  struct BlockSize {
    size_t events = 0, bytes = 0;
  };

  std::vector<Event> events_;
  size_t first_ = 0;  // Those before it have been dropped.
  std::deque<BlockSize> blocks_;
  size_t bytes_ = 0;
};

}  // namespace fastmon
