// The step and phase of each event as it comes. The step finder confirms a step only in the next one's
// backward pass, which a dying job never reaches, so this runs ahead from the finder's latest count.
#pragma once

#include <array>
#include <cstdint>

#include "analyzer/infer/vitals/vitals.h"

namespace fastmon {

enum class WorkRole : uint8_t { kPlain, kMatmul, kUpdate };

struct StepCount {
  int64_t steps = 0;
  int64_t passes_per_step = 0;  // The backward passes of the latest.
  int64_t passes_since = 0;     // Those that have begun since.
};

class PositionTracker {
 public:
  void take_count(const StepCount& count);
  void add(WorkRole work, const Event& event);

  RunPosition now() const;
  int64_t step_ns() const;

 private:
  void begin_forward();
  void begin_step();

  int64_t steps_found_ = 0;
  RunPosition at_;
  bool updated_ = false;                                       // Since the last backward pass.
  int64_t passes_ = 0, first_pass_ = 0, passes_per_step_ = 0;  // Backward passes.
  int64_t step_began_ns_ = 0;
  std::array<int64_t, 3> latest_steps_ns_{};
};

}  // namespace fastmon
