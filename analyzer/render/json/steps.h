// A rank's steps as JSON text. A long run has millions, so they are spelled out without a tree.
#pragma once

#include <string>

#include "analyzer/report/report.h"

namespace fastmon {

// Appends the items of the "steps" array, each on a line of its own.
void append_steps(const Report& report, const RankReport& rank, std::string& text);

// Appends the "whole_trace" object.
void append_whole_trace(const Report& report, const RankReport& rank, std::string& text);

}  // namespace fastmon
