#include "analyzer/report/history/level_shift.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <set>

#include "fastmon/thresholds.h"

namespace fastmon {
namespace {

class Sample {
 public:
  explicit Sample(std::span<const double> values) : sorted_(values.begin(), values.end()) {
    std::ranges::sort(sorted_);
  }

  double quantile(double fraction) const {
    return sorted_[static_cast<size_t>(std::lround(fraction * static_cast<double>(sorted_.size() - 1)))];
  }

  double level() const {
    const auto cut = static_cast<ptrdiff_t>((sorted_.size() + 5) / 10);
    return std::accumulate(sorted_.begin() + cut, sorted_.end() - cut, 0.0) /
           static_cast<double>(std::ssize(sorted_) - 2 * cut);
  }

  // The standard deviation of a normal distribution with the same spread, which single stalls leave alone.
  double deviation() const { return (quantile(0.85) - quantile(0.15)) / 2.07; }
  double error() const { return deviation() / std::sqrt(static_cast<double>(sorted_.size())); }

 private:
  std::vector<double> sorted_;
};

using Bounds = std::pair<size_t, size_t>;

// Adds the stretches in which values above `height` outnumber the others by the most. Each starts where they
// first get ahead.
void add_stretches_above(std::span<const double> series, double height, std::set<Bounds>& found) {
  ptrdiff_t lead = 0, best = 0;
  Bounds stretch;
  for (size_t i = 0; i <= series.size(); ++i) {
    if (lead == 0) stretch.first = i;
    lead = i == series.size() ? 0 : std::max<ptrdiff_t>(0, lead + (series[i] > height ? 1 : -1));
    if (lead > best) {
      best = lead;
      stretch.second = i + 1;
    }
    if (lead > 0) continue;
    if (best >= static_cast<ptrdiff_t>(threshold::kStepsAfterRise) &&
        stretch.first >= threshold::kStepsBeforeRise)
      found.insert(stretch);
    best = 0;
  }
}

// Moves the start to where the most values fall on the right side of `height`.
size_t best_start(std::span<const double> series, const LevelShift& shift, double height) {
  size_t start = shift.start;
  ptrdiff_t lead = 0, best = 0;
  for (size_t i = shift.end; i-- > shift.from + threshold::kStepsBeforeRise;) {
    lead += series[i] > height ? 1 : -1;
    if (lead <= best) continue;
    best = lead;
    start = i;
  }
  return std::min(start, shift.end - threshold::kStepsAfterRise);
}

std::optional<LevelShift> examine(std::span<const double> series, Bounds stretch, double least_rise) {
  constexpr size_t kLeastMemory = 100;
  const auto [start, end] = stretch;
  LevelShift shift{start - std::min(start, std::max(end - start, kLeastMemory)), start, end};
  const auto earlier = [&] { return Sample(series.subspan(shift.from, shift.start - shift.from)); };
  const auto later = [&] { return Sample(series.subspan(shift.start, shift.end - shift.start)); };
  const double low = earlier().level(), high = later().level();
  if (high < low * (1 + least_rise)) return std::nullopt;
  shift.start = best_start(series, shift, (low + high) / 2);

  const Sample before = earlier(), after = later();
  shift.before = before.level();
  shift.after = after.level();
  const double rise = shift.after - shift.before;
  const bool apart = after.quantile(threshold::kLaterQuantile) >
                     before.quantile(threshold::kEarlierQuantile) + threshold::kGapShareOfRise * rise;
  const bool lasting =
      std::min(shift.start - shift.from, shift.end - shift.start) >= threshold::kLongStretchSteps &&
      rise >= std::max(2 * least_rise * shift.before, threshold::kLongStretchDeviations * before.deviation());
  if (rise < least_rise * shift.before ||
      rise < threshold::kRiseStandardErrors * std::hypot(before.error(), after.error()) ||
      !(apart || lasting))
    return std::nullopt;
  return shift;
}

}  // namespace

double level_of(std::span<const double> values) { return values.empty() ? 0 : Sample(values).level(); }

std::vector<LevelShift> find_level_shifts(std::span<const double> series, double least_rise) {
  if (series.size() < threshold::kStepsBeforeRise + threshold::kStepsAfterRise) return {};
  // Whatever the two levels, one of these heights lies well between them.
  const Sample all(series);
  std::set<Bounds> stretches;
  const double lowest = std::max(all.quantile(0), all.quantile(0.5) / 1000);
  for (double rise = least_rise / 2; lowest > 0 && lowest * (1 + rise) < all.quantile(1);
       rise += std::max(least_rise / 2, rise / 16))
    add_stretches_above(series, lowest * (1 + rise), stretches);

  std::vector<LevelShift> shifts;
  for (const Bounds& stretch : stretches) {
    if (const std::optional<LevelShift> shift = examine(series, stretch, least_rise))
      shifts.push_back(*shift);
  }
  return shifts;
}

}  // namespace fastmon
