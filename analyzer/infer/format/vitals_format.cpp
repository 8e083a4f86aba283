#include "analyzer/infer/format/vitals_format.h"

#include <cstdlib>
#include <utility>

#include "analyzer/infer/format/record_writer.h"

namespace fastmon {
namespace trace {
namespace {

constexpr int64_t kMicrosecondNs = 1000;

}  // namespace

std::vector<int64_t> CompactList<EnqueuedCall>::encode(const std::vector<EnqueuedCall>& entries) {
  std::vector<int64_t> numbers;
  numbers.reserve(3 * entries.size());
  EnqueuedCall before{.step = 0};
  for (const EnqueuedCall& entry : entries) {
    numbers.insert(numbers.end(), {entry.time_ns / kMicrosecondNs - before.time_ns / kMicrosecondNs,
                                   entry.step - before.step, entry.call});
    before = entry;
  }
  return numbers;
}

std::optional<std::vector<EnqueuedCall>> CompactList<EnqueuedCall>::decode(const Stored& numbers) {
  std::vector<EnqueuedCall> entries;
  entries.reserve(numbers.size() / 3);
  int64_t microseconds = 0, step = 0;
  for (size_t i = 0; i + 2 < numbers.size(); i += 3) {
    microseconds += numbers[i];
    step += numbers[i + 1];
    if (std::abs(microseconds) >= kLargestNumber / kMicrosecondNs || !std::in_range<int32_t>(step)) return {};
    entries.push_back(
        {microseconds * kMicrosecondNs, static_cast<int32_t>(step), static_cast<uint32_t>(numbers[i + 2])});
  }
  return entries;
}

}  // namespace trace

std::string vitals_line(const Vitals& vitals) {
  std::string line = trace::line_of(vitals);
  line.pop_back();
  return line;
}

std::string beat_line(const Heartbeat& heartbeat) {
  std::string line = trace::line_of(heartbeat);
  line.pop_back();
  return line;
}

}  // namespace fastmon
