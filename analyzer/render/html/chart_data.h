// What the charts and the heat map share.
#pragma once

#include <fmt/core.h>

#include <set>

#include "analyzer/render/html/parts.h"
#include "analyzer/report/step_figures.h"

namespace fastmon {

inline constexpr size_t kMostPoints = 400;

// The page's units, in which numbers are short.
inline constexpr double kToMs = 1e3, kToPercent = 100, kToMiB = 1.0 / (1 << 20);

inline Json absent_part(std::string_view what, const std::string& reason) {
  return {{"absent", page_text(joined({std::string(what), reason}, ": ")) + "."}};
}

inline Json no_steps(const Report& report) {
  return absent_part("No steps", report.performance.step_time_s.reason);
}

inline Json column_json(const StepColumn& column) {
  const std::string first = format_grouped(column.first + 1);
  const std::string name =
      column.steps == 1 ? "step " + first
                        : fmt::format("steps {} to {}", first, format_grouped(column.first + column.steps));
  return {{"step", column.first + 1},
          {"name", name + (column.warmup    ? " (warm-up)"
                           : column.partial ? " (cut)"
                                            : "")},
          {"warmup", column.warmup},
          {"partial", column.partial}};
}

inline std::string averaging(const std::vector<StepColumn>& columns, const char* item) {
  const int64_t steps = std::ranges::max(columns, {}, &StepColumn::steps).steps;
  return steps > 1 ? fmt::format("A {} is of up to {}.", item, format_plural(steps, "step")) : "";
}

// Collects a chart's caveats. Reasons quote figures that differ from step to step, so only one of each kind
// is kept.
class ChartCaveats {
 public:
  void add(const Figure<double>& figure) {
    if (figure.exact() || figure.reason.empty()) return;
    const char* lead = !figure.value ? "No single figure" : kLeads[static_cast<size_t>(figure.certainty)];
    if (seen_.insert(lead).second) sentences_.push_back(fmt::format("{}: {}.", lead, figure.reason));
  }

  std::string text() const { return page_text(joined(sentences_, " ")); }

 private:
  static constexpr std::array kLeads = {"", "~ Estimated", "≥ Lower bound", "≤ Upper bound", "Declared"};

  std::set<const char*> seen_;
  std::vector<std::string> sentences_;
};

}  // namespace fastmon
