// The parts of the terminal report that have files of their own, and what they share.
#pragma once

#include <string>
#include <vector>

#include "analyzer/merge/figures/units.h"
#include "analyzer/merge/report.h"
#include "analyzer/render/terminal/screen.h"

namespace fastmon {

void show_warnings(const std::vector<Warning>& warnings, size_t all_ranks, bool details, Screen& screen);
void show_headline(const Report& report, Screen& screen);
void show_ranks(const Report& report, size_t most_rows, Screen& screen);
void show_models(const JobModel& job, Screen& screen);
void show_memory_contents(const Report& report, Screen& screen);
void show_model_details(const Report& report, Screen& screen);

std::string size_text(const ModelSize& model);       // "about 124M (124439808 params)"
std::string trainable_text(const ModelSize& model);  // "all trainable"

// A stray file beside the traces takes nothing from the figures, so it does not stand above them.
inline bool is_aside(const Warning& warning) { return warning.code == "skipped_file"; }

// With its mark if it is not exact; empty if it is not known.
template <typename Number, typename Format>
std::string marked(const Figure<Number>& figure, Format format) {
  return figure.value ? std::string(mark_of(figure.certainty)) + format(*figure.value) : "";
}

// Leaves out empty parts.
std::string joined(const std::vector<std::string>& parts, std::string_view separator = ", ");

// A mean number of calls: "13", "0.50".
std::string format_calls(double calls);

}  // namespace fastmon
