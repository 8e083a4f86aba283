// A step's collectives in a few bytes each. docs/trace-format.md gives the layout.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/infer/rank_result.h"

namespace fastmon {

inline constexpr size_t kMostWithStarts = 64;

// All is exact but the starts in a long list: reports compare durations, and starts would double its size.
std::string pack_collectives(std::span<const CollectiveRun> runs);

// Nothing if it is damaged.
std::optional<std::vector<CollectiveRun>> unpack_collectives(std::string_view packed);

}  // namespace fastmon
