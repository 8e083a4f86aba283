// This process's entry in the list that `fastmon run` reads.
#pragma once

#include <string>
#include <string_view>

namespace fastmon::shim {

// Both are empty without `fastmon run`. fastmon/trace_list.h describes them.
struct TraceLists {
  std::string local, shared;
};

void add_to_trace_list(const TraceLists& lists, std::string_view entry);

}  // namespace fastmon::shim
