// What is usual in a short list.
#pragma once

#include <algorithm>
#include <vector>

namespace fastmon::steps {

// The lower of the two middle values, since pauses and logging only ever add work. 0 for an empty list.
template <typename Number>
Number lower_median(std::vector<Number> values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>((values.size() - 1) / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

// Whether at least half of the values are the same.
template <typename Number>
bool is_regular(const std::vector<Number>& values) {
  return 2 * std::ranges::count(values, lower_median(values)) >= std::ssize(values);
}

}  // namespace fastmon::steps
