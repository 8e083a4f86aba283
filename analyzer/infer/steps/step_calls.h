// What the library wrappers alone see of a step: its GEMMs, convolutions and backward passes.
#pragma once

#include <cstdint>
#include <vector>

#include "analyzer/infer/steps/marks.h"

namespace fastmon {

// A backward pass counts as one call.
inline bool is_wrapped_call(const Mark& mark) {
  return mark.role == Role::kBackward ? mark.detail != 0 : mark.wrapped;
}

struct StepCalls {
  void add(const Mark& mark) {
    constexpr size_t kMostTokens = 1 << 16;
    if (!is_wrapped_call(mark)) return;
    if (mark.role == Role::kBackward) {
      passes += trailing > 0 || passes == 0;
      trailing = 0;
    } else {
      ++(passes == 0 ? leading : trailing);
      if (passes == 0 && tokens.size() < kMostTokens) tokens.push_back(mark.token);
    }
  }

  bool operator==(const StepCalls&) const = default;

  int64_t passes = 0;
  int64_t leading = 0, trailing = 0;  // Calls before the first backward pass, and after the last.
  std::vector<uint32_t> tokens;       // Of the leading ones.
};

}  // namespace fastmon
