// The ranks' shares of the model, as they tell each other through small files in the trace folder.
#pragma once

#include <map>
#include <string>

#include "analyzer/infer/tensors/weights/rank_model.h"
#include "shim/write/launch.h"

namespace fastmon::shim {

class ShareFolder {
 public:
  explicit ShareFolder(const RunPlace& place);

  void publish(int rank, int world_size, const RankModel& model, bool for_other_processes);

  // Reads some of the files that have appeared. True if it found a new share.
  bool collect(int world_size);

  const std::map<int, RankModel>& shares() const { return shares_; }

 private:
  std::string path_of(int rank, int world_size) const;

  std::string folder_;
  int own_names_;
  int64_t started_s_;
  std::map<int, RankModel> shares_;
};

}  // namespace fastmon::shim
