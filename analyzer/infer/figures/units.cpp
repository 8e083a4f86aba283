#include "analyzer/infer/figures/units.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <initializer_list>

namespace fastmon {
namespace {

// to_chars, unlike printf, ignores a locale that the job may have set.
std::string fixed(double value, int decimals) {
  std::array<char, 320> digits{};
  return {digits.data(),
          std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed, decimals).ptr};
}

// In the first unit that leaves at most three digits before the point.
std::string scaled(double value, double factor, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; std::abs(value) >= 999.5 && unit + 1 != units.end(); ++unit) value /= factor;
  return format_significant(value) + *unit;
}

std::string two_units(int64_t amount, int per_large, const char* large, const char* small) {
  const int64_t rest = amount % per_large;
  return std::to_string(amount / per_large) + large + (rest < 10 ? " 0" : " ") + std::to_string(rest) + small;
}

}  // namespace

std::string format_significant(double value) {
  const double size = std::abs(value);
  if (size == 0) return "0";
  return fixed(value, size >= 99.95 ? 0 : size >= 9.995 ? 1 : size >= 0.09995 ? 2 : 3);
}

std::string format_count(int64_t count) {
  if (count > -1000 && count < 1000) return std::to_string(count);
  return scaled(static_cast<double>(count), 1000, {"", "K", "M", "B", "T"});
}

std::string format_parameters(int64_t count) {
  return format_count(count) + " (" + std::to_string(count) + " params)";
}

std::string format_grouped(int64_t count) {
  std::string text = std::to_string(count);
  const size_t sign = count < 0 ? 1 : 0;
  for (size_t end = text.size(); end > sign + 3; end -= 3) text.insert(end - 3, 1, ',');
  return text;
}

std::string format_bytes(int64_t bytes) {
  if (bytes > -1000 && bytes < 1000) return std::to_string(bytes) + " B";
  return scaled(static_cast<double>(bytes), 1024, {" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

std::string format_duration(double seconds) {
  if (std::abs(seconds) < 5e-10) return "0";
  if (seconds < 0) return "-" + format_duration(-seconds);
  if (seconds < 99.95) return scaled(seconds * 1e6, 1000, {" us", " ms", " s"});
  const int64_t whole = std::llround(std::min(seconds, 1e15));
  if (whole < 3600) return two_units(whole, 60, "m", "s");
  const int64_t minutes = (whole + 30) / 60;
  if (minutes < int64_t{48} * 60) return two_units(minutes, 60, "h", "m");
  return two_units((minutes + 30) / 60, 24, "d", "h");
}

std::string format_percent(double fraction) {
  const double percent = fraction * 100;
  const double size = std::abs(percent);
  if (size < 0.005) return "0.0%";
  return fixed(percent, size < 0.05 ? 2 : 1) + "%";
}

std::string format_plural(int64_t count, std::string_view noun) {
  return format_grouped(count) + " " + std::string(noun) + (count == 1 ? "" : "s");
}

std::string format_ranges(std::span<const int> numbers, size_t most_ranges) {
  std::string text;
  for (size_t first = 0, ranges = 0; first < numbers.size(); ++ranges) {
    if (ranges > 0) text += ", ";
    if (ranges == most_ranges) return text + "…";
    size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    text += std::to_string(numbers[first]);
    if (last > first) text += "-" + std::to_string(numbers[last]);
    first = last + 1;
  }
  return text;
}

std::string format_ranks(std::span<const int> ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + format_ranges(ranks);
}

}  // namespace fastmon
