// Answers getdents for the folders in which the job has changed something.
#pragma once

#include "estimate/guard/call.h"
#include "estimate/guard/overlay.h"

namespace fastmon::guard {

class Listings {
 public:
  explicit Listings(Overlay& overlay) : overlay_(overlay) {}

  void add_routes(Routes& routes);

 private:
  Answer read_entries(const Call& call);

  Overlay& overlay_;

  // The latest folder's entries by position, as a large one takes many calls.
  std::string path_;
  std::multimap<int64_t, FolderEntry> entries_;
};

}  // namespace fastmon::guard
