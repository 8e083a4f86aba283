// Each GEMM, convolution and attention shape with its speed, so that a slow layer shows.
#pragma once

#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

// Longest first.
std::vector<ShapeRow> shapes_of(const std::vector<RankReport>& ranks);

}  // namespace fastmon
