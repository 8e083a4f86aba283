// How far each stream is known to have got. A stream runs its launches in order, so one mark covers them all.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "fastmon/events.h"

namespace fastmon {

class StreamMarks {
 public:
  void reach(uint32_t stream, uint32_t correlation) {
    constexpr size_t kMostStreams = 256;
    const auto mark = std::ranges::find(marks_, stream, &Mark::stream);
    if (mark != marks_.end()) {
      if (!mark->covers(correlation)) mark->correlation = correlation;
      return;
    }
    if (marks_.size() == kMostStreams) marks_.erase(marks_.begin());
    marks_.push_back({stream, correlation});
  }

  // A graph's nodes run on streams of the driver's choice.
  bool passed(uint32_t stream, uint32_t correlation, bool graph) const {
    return std::ranges::any_of(marks_, [&](const Mark& mark) {
      return (graph || mark.stream == stream) && mark.covers(correlation);
    });
  }

  bool empty() const { return marks_.empty(); }

 private:
  struct Mark {
    uint32_t stream, correlation;

    // The ids wrap around.
    bool covers(uint32_t other) const { return static_cast<int32_t>(correlation - other) >= 0; }
  };

  std::vector<Mark> marks_;
};

}  // namespace fastmon
