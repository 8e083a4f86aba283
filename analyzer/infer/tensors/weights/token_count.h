// Counts a step's tokens once lookups are no longer traced. The first layer's matmuls are traced in every
// step, and their rows grow with the tokens.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "fastmon/events.h"

namespace fastmon {

using Layer = std::pair<int64_t, int64_t>;  // A weight's outputs and inputs.

class TokenCount {
 public:
  void begin_step();
  void add(const Event& event);

  // The step's library calls, whether they ran or were captured, took in this many tokens.
  void calibrate(Layer first_layer, int64_t tokens);

  // Of the work that ran in this step; -1 where that is not known.
  int64_t tokens() const;

 private:
  using Rows = std::map<Layer, int64_t>;

  Rows called_, ran_;
  std::map<uint32_t, Rows> graphs_;
  std::optional<std::pair<Layer, int64_t>> matmul_;  // Until its launch says whether it is captured.
  CallId call_ = 0;
  Layer first_layer_;
  int64_t counted_tokens_ = -1, counted_rows_ = 0;
};

}  // namespace fastmon
