// Reports and diffs as text for people.
#pragma once

#include <string>

#include "analyzer/report/diff.h"
#include "analyzer/report/report.h"

namespace fastmon {

struct TerminalOptions {
  bool colour = false;
  bool details = false;  // Otherwise a healthy job fits one screen.
};

std::string render_terminal(const Report& report, const TerminalOptions& options = {});
std::string render_terminal(const Diff& diff, const TerminalOptions& options = {});

}  // namespace fastmon
