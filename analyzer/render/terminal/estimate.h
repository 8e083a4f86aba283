// An estimate as text for people.
#pragma once

#include "analyzer/estimate/estimate.h"
#include "analyzer/render/terminal/terminal.h"

namespace fastmon {

std::string render_terminal(const Estimate& estimate, const TerminalOptions& options = {});

}  // namespace fastmon
