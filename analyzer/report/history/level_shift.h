// Finds the stretches in which a series stays clearly above the level that it had before.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace fastmon {

struct LevelShift {
  size_t from = 0, start = 0, end = 0;  // [from, start) is the time before, and [start, end) the stretch.
  double before = 0, after = 0;
};

// The mean without the highest and lowest tenth, at least one of each from five values up.
double level_of(std::span<const double> values);

// Returns the stretches that rise by `least_rise` of the earlier level, or more. They may overlap.
std::vector<LevelShift> find_level_shifts(std::span<const double> series, double least_rise);

}  // namespace fastmon
