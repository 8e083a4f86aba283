// Union-find over 0, 1, 2… A set is named by its least member.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

namespace fastmon {

class DisjointSets {
 public:
  explicit DisjointSets(size_t count = 0) : parents_(count) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  size_t add() { return parents_.emplace_back(parents_.size()); }

  size_t find(size_t member) const {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  void join(size_t one, size_t other) {
    const size_t a = find(one), b = find(other);
    parents_[std::max(a, b)] = std::min(a, b);
  }

 private:
  mutable std::vector<size_t> parents_;
};

}  // namespace fastmon
