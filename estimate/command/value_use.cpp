#include "estimate/command/value_use.h"

#include <fmt/core.h>

namespace fastmon {

void ValueUse::add(const ValueUse& other) {
  for (const auto kind :
       {&ValueUse::worst_cases, &ValueUse::flags, &ValueUse::counts, &ValueUse::numbers, &ValueUse::spreads})
    (this->*kind).insert((other.*kind).begin(), (other.*kind).end());
  overrode_masks |= other.overrode_masks;
  if (doubt.empty()) doubt = other.doubt;
}

std::string format_places(const Places& places) {
  constexpr size_t kMostNamed = 4;
  std::string text;
  size_t count = 0;
  for (const std::string& place : places) {
    if (!place.empty() && ++count <= kMostNamed) text += (count > 1 ? ", " : "") + place;
  }
  if (count > kMostNamed) text += fmt::format(" and {} more", count - kMostNamed);
  return count > 0 ? text : "the backward pass";
}

}  // namespace fastmon
