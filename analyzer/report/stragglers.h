// The ranks that the others wait for.
#pragma once

#include <memory>

#include "analyzer/report/collectives.h"

namespace fastmon {

class StragglerSearch {
 public:
  explicit StragglerSearch(const std::vector<RankReport>& ranks);
  ~StragglerSearch();

  void add(const MatchedCollective& collective);

  // Costliest first. Nothing where too few steps could be compared across ranks.
  std::optional<std::vector<Straggler>> finish() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fastmon
