#include "analyzer/infer/tensors/weights/structure.h"

#include <algorithm>

namespace fastmon {
namespace {

// These keep the search linear. A block with 256 experts has about 800 weights.
constexpr size_t kLongestBlock = 2048;
constexpr int kDeepestSearch = 12;

struct Repetition {
  size_t start = 0, length = 0, repeat = 0;

  size_t covered() const { return length * repeat; }
};

// The run that covers the most weights; of those, the one with the shortest block.
Repetition longest_run(std::span<const WeightShape> weights) {
  Repetition best;
  for (size_t length = 1; length <= std::min(weights.size() / 2, kLongestBlock); ++length) {
    size_t matched = 0;
    for (size_t i = length; i < weights.size(); ++i) {
      matched = weights[i] == weights[i - length] ? matched + 1 : 0;
      if (matched < length || matched + length <= best.covered() || matched % length != 0) continue;
      best = {i + 1 - matched - length, length, matched / length + 1};
    }
    if (best.covered() == weights.size()) break;
  }
  return best;
}

void group(std::span<const WeightShape> weights, int depth, std::vector<WeightGroup>& groups) {
  if (weights.empty()) return;
  const Repetition run = depth < kDeepestSearch ? longest_run(weights) : Repetition{};
  // A norm's scale and shift are alike, but make no block.
  if (run.repeat == 0 ||
      (run.length == 1 && weights[run.start].role == WeightRole::kOther && run.repeat < 4)) {
    groups.push_back({1, {weights.begin(), weights.end()}});
    return;
  }
  const std::span<const WeightShape> block = weights.subspan(run.start, run.length);
  group(weights.first(run.start), depth + 1, groups);
  groups.push_back({static_cast<int64_t>(run.repeat), {block.begin(), block.end()}});
  group(weights.subspan(run.start + run.covered()), depth + 1, groups);
}

}  // namespace

std::vector<WeightGroup> group_weights(std::span<const WeightShape> weights) {
  std::vector<WeightGroup> groups;
  group(weights, 0, groups);
  return groups;
}

void append_weights(std::span<const WeightGroup> groups, std::vector<WeightShape>& weights) {
  for (const WeightGroup& group : groups) {
    for (int64_t i = 0; i < group.repeat; ++i) {
      weights.insert(weights.end(), group.weights.begin(), group.weights.end());
    }
  }
}

}  // namespace fastmon
