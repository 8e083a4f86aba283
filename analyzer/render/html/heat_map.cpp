// The data of the heat map of ranks by steps.
#include <cmath>

#include "analyzer/render/html/chart_data.h"

namespace fastmon {
namespace {

constexpr size_t kMostMapRows = 1024, kMostCells = 1 << 16;

// Four digits, and no more than three decimals.
Json shortened(double value) {
  if (value >= 1000) return std::llround(value);
  const double scale = value < 10 ? 1000 : value < 100 ? 100 : 10;
  return std::round(value * scale) / scale;
}

struct HeatMetric {
  const char *name, *unit;
  double scale;
  bool low_is_bad;
  Figure<double> (*of)(const StepGroup&);
};

// A part of the step has the certainty of the step time.
template <double TimeSplit::*kPart>
Figure<double> time_in(const StepGroup& group) {
  const std::optional<TimeSplit>& time = group.performance.time;
  if (!time) return {.reason = "some steps have no GPU times"};
  const Figure<double>& step = group.performance.step_time_s;
  return {*time.*kPart, step.certainty, step.reason};
}

// A cell has one colour, so a range shows its lower end.
Figure<double> mfu_in(const StepGroup& group) {
  const Utilization& mfu = group.performance.throughput.mfu;
  if (mfu.range) return {mfu.range->low, Certainty::kLowerBound, mfu.reason};
  return {mfu.value, mfu.certainty, mfu.reason};
}

Figure<double> memory_in(const StepGroup& group) {
  const Figure<int64_t>& peak = group.peak_allocated_bytes;
  return {peak.value ? std::optional(static_cast<double>(*peak.value)) : std::nullopt, peak.certainty,
          peak.reason};
}

constexpr auto kHeatMetrics = std::to_array<HeatMetric>({
    {"Step time", "ms", kToMs, false, [](const StepGroup& group) { return group.performance.step_time_s; }},
    {"MFU", "%", kToPercent, true, mfu_in},
    {"Compute", "ms", kToMs, false, time_in<&TimeSplit::compute_s>},
    {"Exposed communication", "ms", kToMs, false, time_in<&TimeSplit::exposed_communication_s>},
    {"Idle", "ms", kToMs, false, time_in<&TimeSplit::idle_s>},
    {"Peak memory", "MiB", kToMiB, false, memory_in},
});

// Where ranks share a row, a cell shows the worst of them: a mean would hide the one that matters.
struct HeatLayer {
  const HeatMetric& metric;
  std::vector<std::optional<double>> values;
  std::string marks;  // The first letter of each value's certainty; "." where it is exact.
  ChartCaveats doubts;

  void add(size_t cell, const StepGroup& group) {
    const Figure<double> figure = metric.of(group);
    doubts.add(figure);
    std::optional<double>& worst = values[cell];
    if (!figure.value || (worst && (*figure.value < *worst) != metric.low_is_bad)) return;
    worst = figure.value;
    marks[cell] = figure.exact() ? '.' : name_of(figure.certainty)[0];
  }

  Json json() const {
    const auto number = [&](const auto& value) { return value ? shortened(*value * metric.scale) : Json(); };
    return {{"name", metric.name},
            {"unit", metric.unit},
            {"low_is_bad", metric.low_is_bad},
            {"values", array_of(values, number)},
            {"marks", marks.substr(0, marks.find_last_not_of('.') + 1)},
            {"caveats", doubts.text()}};
  }
};

Json heat_rows(const Report& report, size_t ranks_in_row) {
  const std::set<int> stragglers = straggling_ranks(report);
  Json rows = Json::array();
  for (size_t i = 0; i < report.ranks.size(); i += ranks_in_row) {
    const RankReport& first = report.ranks[i];
    const int last = report.ranks[std::min(i + ranks_in_row, report.ranks.size()) - 1].rank;
    const auto straggler = stragglers.lower_bound(first.rank);
    const bool straggles = straggler != stragglers.end() && *straggler <= last;
    const std::string label = fmt::format("rank {}", straggles ? *straggler : first.rank);
    rows.push_back(
        {{"label", label},
         {"name", first.rank < last
                      ? fmt::format("the worst of ranks {} to {}", first.rank, last)
                      : joined({label, page_text(first.result.process.host, kLongestHost)}, " on ")},
         {"straggler", straggles}});
  }
  return rows;
}

// Ranks wait for each other, so their step times are alike. The heat map opens on the part of the step in
// which a straggler is late.
const char* most_telling_metric(const Report& report) {
  if (!report.stragglers || report.stragglers->empty()) return "Step time";
  const StragglerCause cause = report.stragglers->front().cause;
  return cause == StragglerCause::kSlowKernels || cause == StragglerCause::kMoreWork ? "Compute" : "Idle";
}

}  // namespace

Json heat_map_json(const Report& report) {
  const size_t ranks_in_row = (report.ranks.size() + kMostMapRows - 1) / kMostMapRows;
  const Json rows = heat_rows(report, ranks_in_row);
  const std::vector<StepColumn> columns =
      step_columns(report, std::min(kMostPoints, kMostCells / rows.size()));
  if (columns.empty()) return no_steps(report);
  const size_t cells = rows.size() * columns.size();
  std::vector<HeatLayer> layers;
  layers.reserve(kHeatMetrics.size());
  for (const HeatMetric& metric : kHeatMetrics)
    layers.push_back({metric, std::vector<std::optional<double>>(cells), std::string(cells, '.')});
  for (size_t i = 0; i < report.ranks.size(); ++i) {
    for_each_column(report, report.ranks[i], columns, [&](size_t column, const StepGroup& group) {
      for (HeatLayer& layer : layers) layer.add(i / ranks_in_row * columns.size() + column, group);
    });
  }
  Json metrics = Json::array();
  for (const HeatLayer& layer : layers) {
    if (std::ranges::any_of(layer.values, [](const auto& value) { return value.has_value(); }))
      metrics.push_back(layer.json());
  }
  return {{"timed", true},
          {"note", joined({"The scale spans the settled steps.", averaging(columns, "cell")}, " ")},
          {"ranks_in_row", ranks_in_row},
          {"rows", rows},
          {"columns", array_of(columns, column_json)},
          {"first", most_telling_metric(report)},
          {"metrics", std::move(metrics)}};
}

}  // namespace fastmon
