// Takes apart the work between two backward passes: an update, a pause and a forward pass, any of them
// absent.
//
// The forward pass is known by its likeness to an earlier one, and what precedes it is the rest.
#pragma once

#include <cstdint>
#include <vector>

#include "analyzer/infer/steps/marks.h"

namespace fastmon {

// A step's work up to its first backward pass.
struct Opening {
  enum class Start : uint8_t {
    kExact,
    kEarly,    // Start-up comes before it.
    kUnknown,  // The trace may have begun before it or inside it.
  };

  Opening() = default;
  Opening(Marks work, Start how_it_starts);

  std::vector<Mark> marks;
  Start start = Start::kUnknown;
  size_t first_matmul = 0;
  int64_t matmuls = 0;
  std::vector<uint32_t> own_updates;  // Tokens that would tell of an update, had the model not used them.
};

enum class UpdateSign : uint8_t {
  kNone,
  kWeightsWritten,
  kOwnMatmuls,  // Matmuls unlike the model's, as in Muon.
  kNamed,
};

// Positions among the interval's marks.
struct IntervalParts {
  UpdateSign evidence = UpdateSign::kNone;
  size_t evidence_end = 0;
  size_t pause = 0;        // Where an evaluation begins, else `forward`.
  size_t forward = 0;      // Where the next forward pass begins, else the size.
  bool cut_short = false;  // The opening lacks part of this forward pass.
};

// `backward_follows` is false at the end of a step or of the trace, where no forward pass need be found.
IntervalParts split_interval(Marks marks, const Opening& opening, bool backward_follows);

// Where the first step begins in the work before the first backward pass, given a later step's opening.
size_t find_first_forward(Marks marks, const Opening* later);

}  // namespace fastmon
