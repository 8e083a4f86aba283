// A stretch of one rank's host events. Each host event belongs to exactly one segment.
#pragma once

#include <cstdint>
#include <span>

#include "fastmon/events.h"

namespace fastmon {

enum class SegmentKind : uint8_t {
  kStartup,  // Before the first step. May come in several pieces.
  kStep,
  kPause,  // Evaluation or a checkpoint between steps.
  kRest,   // After the last step, or where no step could be found. May come in several pieces.
};

struct Segment {
  SegmentKind kind = SegmentKind::kRest;
  std::span<const Event> events;  // Without GpuTime. In a step, each has its phase.
};

}  // namespace fastmon
