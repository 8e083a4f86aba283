// One frame of `fastmon top`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "analyzer/render/terminal/screen.h"
#include "analyzer/report/report.h"

namespace fastmon {

struct TopView {
  bool colour = false;
  size_t width = 80;
  size_t height = std::numeric_limits<size_t>::max();  // With a height, the last line names the keys.
  size_t first_row = 0;                                // Rendering keeps it within the table.
  size_t rows_shown = 0;                               // Set by rendering.
};

// Made once for each report, so that scrolling and resizing cost nothing.
struct TopFrame {
  std::string title;
  std::vector<std::string> job;
  std::vector<std::pair<std::string, Style>> alerts;  // The most urgent first.
  std::vector<TableRow> ranks;                        // Those in trouble first.
};

TopFrame top_frame(const Report& report, int64_t now_unix_ns);
TopFrame waiting_frame(const std::string& reason);

std::string render_top(const TopFrame& frame, TopView& view);

}  // namespace fastmon
