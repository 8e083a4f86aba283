#include "estimate/command/search.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace fastmon {
namespace {

struct Sample {
  int64_t value = 0;
  double excess = 0;  // Over the card; negative where it fits.
};

// On a nearly full card, what the allocator holds says little: it frees its cache only when it must.
double excess_of(const Estimate& estimate) {
  const RankEstimate& rank = estimate.ranks[estimate.worst];
  return static_cast<double>(-rank.spare_bytes() - (estimate.fit == Fit::kFits ? rank.cached_bytes : 0));
}

// Where the line through the two meets the card's size.
std::optional<double> crossing(const Sample& a, const Sample& b) {
  const double slope = (b.excess - a.excess) / static_cast<double>(b.value - a.value);
  if (!(slope > 0)) return std::nullopt;
  return std::floor(static_cast<double>(b.value) - b.excess / slope);
}

// Every value up to `fits` fits, and none from `fails` on.
class Bracket {
 public:
  explicit Bracket(SearchRange range) : fits_(range.low - 1), fails_(range.high + 1) {}

  bool closed() const { return fails_ - fits_ == 1; }

  int64_t next() const {
    constexpr int64_t kFirstLeap = 4;
    constexpr int kMostPoorGuesses = 2;
    const int64_t middle = fits_ + (fails_ - fits_) / 2;
    if (samples_.empty()) return fits_ + 1;
    // Far too large a value may fail for other reasons, such as the size of the data set.
    if (samples_.size() == 1) return inside(static_cast<double>(std::max<int64_t>(fits_, 1) * kFirstLeap));
    const std::optional<double> guess = crossing(samples_[samples_.size() - 2], samples_.back());
    return guess && poor_guesses_ <= kMostPoorGuesses ? inside(*guess) : middle;
  }

  void add(const Sample& sample, bool fits) {
    const int64_t before = fails_ - fits_;
    (fits ? fits_ : fails_) = sample.value;
    samples_.push_back(sample);
    poor_guesses_ = samples_.size() > 2 && fails_ - fits_ > (before + 1) / 2 ? poor_guesses_ + 1 : 0;
  }

 private:
  int64_t inside(double value) const {
    return std::llround(std::clamp(value, static_cast<double>(fits_ + 1), static_cast<double>(fails_ - 1)));
  }

  int64_t fits_, fails_;
  std::vector<Sample> samples_;
  int poor_guesses_ = 0;  // In a row, that did not halve the bracket.
};

}  // namespace

SearchRange parse_range(const std::string& text) {
  constexpr int64_t kLargest = int64_t{1} << 40;
  const auto parse = [](std::string_view part, int64_t& number) {
    const auto [end, error] = std::from_chars(part.begin(), part.end(), number);
    return error == std::errc{} && end == part.end() && number >= 0 && number <= kLargest;
  };
  SearchRange range;
  const size_t dots = text.find("..");
  const std::string_view view = text;
  if (dots == std::string::npos || !parse(view.substr(0, dots), range.low) ||
      !parse(view.substr(dots + 2), range.high) || range.low > range.high) {
    throw std::invalid_argument("--search needs a range of whole numbers, such as 1..64, not \"" + text +
                                "\"");
  }
  return range;
}

std::vector<std::string> with_value(std::vector<std::string> command, int64_t value) {
  for (std::string& word : command) {
    for (size_t at = word.find("{}"); at != std::string::npos; at = word.find("{}", at))
      word.replace(at, 2, std::to_string(value));
  }
  return command;
}

Estimate search_largest(SearchRange range, const std::function<Estimate(int64_t)>& estimate_for) {
  SearchResult search{range.low, range.high};
  Estimate best;
  for (Bracket bracket(range); !bracket.closed();) {
    const int64_t value = bracket.next();
    Estimate estimate = estimate_for(value);
    const bool fits = estimate.fit == Fit::kFits;
    bracket.add({value, excess_of(estimate)}, fits);
    search.trials.push_back(
        {value, estimate.ranks[estimate.worst].needed_bytes(), estimate.fit, estimate.doubt});
    if (fits) search.largest = value;
    if (fits || value == range.low) best = std::move(estimate);
  }
  std::ranges::sort(search.trials, {}, &SearchTrial::value);
  best.search = std::move(search);
  return best;
}

}  // namespace fastmon
