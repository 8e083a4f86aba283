// A number together with how far it can be trusted.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace fastmon {

enum class Certainty : uint8_t { kExact, kEstimate, kLowerBound, kUpperBound, kDeclared };

template <typename Number>
struct Figure {
  std::optional<Number> value;
  Certainty certainty = Certainty::kExact;
  std::string reason;  // Why it is absent or not exact.

  bool exact() const { return value && certainty == Certainty::kExact; }

  // Adds a doubt. Doubts that pull in different directions leave an estimate.
  void weaken(Certainty doubt, const std::string& why) {
    if (!value || doubt == Certainty::kExact) return;
    certainty = certainty == Certainty::kExact || certainty == doubt ? doubt : Certainty::kEstimate;
    if (reason.find(why) == std::string::npos) reason += (reason.empty() ? "" : "; ") + why;
  }
};

}  // namespace fastmon
