// The data of the four charts.
#include <fmt/core.h>

#include <algorithm>

#include "analyzer/render/html/chart_data.h"

namespace fastmon {
namespace {

struct SeriesStyle {
  const char* unit;
  double scale;
  std::string (*format)(double);
};

// A figure that is bounded on both sides has only a band.
Json point_json(const AcrossRanks& point, const SeriesStyle& style) {
  const Utilization& mean = point.mean;
  Json json = {{"text", mean.range   ? format_utilization(mean)
                        : mean.value ? marked(mean, style.format)
                                     : "not known"}};
  if (mean.value) json["value"] = *mean.value * style.scale;
  if (mean.value && mean.certainty == Certainty::kEstimate) json["estimate"] = true;
  if (const auto band = mean.range ? mean.range : point.spread) {
    json["low"] = band->low * style.scale;
    json["high"] = band->high * style.scale;
    if (!mean.range)
      json["spread"] = fmt::format("ranks from {} to {}", style.format(band->low), style.format(band->high));
  }
  return json;
}

bool is_known(const AcrossRanks& point) { return point.mean.value || point.mean.range; }

Json series_json(const std::vector<AcrossRanks>& points, const SeriesStyle& style, const std::string& note) {
  ChartCaveats doubts;
  for (const AcrossRanks& point : points) doubts.add(point.mean);
  return {{"timed", true},
          {"note", note},
          {"caveats", doubts.text()},
          {"unit", style.unit},
          {"points", array_of(points, [&](const AcrossRanks& point) { return point_json(point, style); })}};
}

void add_series(const Report& report, Json& page) {
  const std::vector<StepColumn> columns = step_columns(report, kMostPoints);
  page["columns"] = array_of(columns, column_json);
  page["step_time"] = page["mfu"] = no_steps(report);
  if (columns.empty()) return;
  const JobSteps job = job_steps(report, columns);
  const std::string note =
      joined({report.ranks.size() > 1 ? "The mean of the ranks; the band spans them." : "",
              averaging(columns, "point"), columns[0].warmup ? "Warm-up and estimates are dashed." : ""},
             " ");
  page["step_time"] = series_json(job.step_time_s, {"ms", kToMs, format_duration}, note);
  if (std::ranges::any_of(job.mfu, is_known)) {
    const bool ranged = report.performance.throughput.mfu.range.has_value();
    page["mfu"] =
        series_json(job.mfu, {"%", kToPercent, format_percent},
                    ranged ? joined({"The band spans the bounds.", averaging(columns, "point")}, " ") : note);
  } else if (std::ranges::any_of(job.model_tflops, is_known)) {
    page["mfu"] =
        series_json(job.model_tflops, {"TFLOP/s", 1, format_significant},
                    page_text("TFLOP/s per GPU instead, since " + job.mfu.back().mean.reason + ". " + note));
  } else {
    page["mfu"] = absent_part("Not known", report.performance.throughput.mfu.reason);
  }
}

Json waterfall_json(const Report& report) {
  if (report.waterfall.empty()) return absent_part("Not known", "the trace has no GPU times");
  const Utilization& mfu = report.performance.throughput.mfu;
  Json parts = Json::array();
  for (const WaterfallPart& part : report.waterfall) {
    const bool is_mfu = part.code == "mfu";
    if (!is_mfu && part.time_s == 0) continue;
    parts.push_back({{"label", part.label},
                     {"share", part.share * kToPercent},
                     {"mfu", is_mfu},
                     {"text", fmt::format("{}{}, {}", is_mfu ? mark_of(mfu.certainty) : "",
                                          format_percent(part.share), format_duration(part.time_s))}});
  }
  const char* span = report.performance.basis == Basis::kWholeTrace ? "whole trace" : "mean step";
  const bool reaches_mfu = report.waterfall.back().code == "mfu";
  return {{"timed", true},
          {"note", reaches_mfu ? fmt::format("From the card's peak down to the MFU: where the {} goes.", span)
                               : fmt::format("Where the {} goes. It does not lead down to an MFU.", span)},
          {"caveats", page_text(Reasons().of(mfu).text())},
          {"parts", parts}};
}

Json phases_json(const std::vector<MemorySample>& samples) {
  constexpr std::array kNames = {"", "forward", "backward", "optimizer"};
  Json phases = Json::array();
  for (size_t i = 0; i < samples.size(); ++i) {
    if (i > 0 && samples[i].phase == samples[i - 1].phase) continue;
    phases.push_back({{"name", kNames[static_cast<size_t>(samples[i].phase)]},
                      {"start", static_cast<double>(samples[i].time_ns) / 1e6}});
  }
  return phases;
}

Json memory_json(const Report& report) {
  const RankReport& rank = report.ranks[report.memory.fullest];
  const RankMemory& memory = rank.result.tensors.memory;
  const std::vector<MemorySample>& samples = memory.curve.samples;
  if (samples.empty()) {
    const Figure<int64_t>& peak = report.memory.peak_allocated_bytes;
    return absent_part("Not known", peak.value ? "no whole step has the allocator's totals" : peak.reason);
  }
  double highest = 1;
  const auto line = [&](auto bytes_in) {
    return array_of(samples, [&](const MemorySample& sample) {
      const double size = static_cast<double>(bytes_in(sample)) * kToMiB;
      highest = std::max(highest, size);
      return size;
    });
  };
  const Json allocated = line([](const MemorySample& sample) { return sample.allocated_bytes; });
  const bool split = samples[0].split.has_value();
  Json layers = split ? Json::object() : Json{{"allocated", allocated}};
  for (size_t i = 0; split && i < kCategoryLabels.size(); ++i) {
    const auto bytes = [i](const MemorySample& sample) { return sample.split.value_or(MemorySplit{})[i]; };
    if (std::ranges::any_of(samples, bytes)) layers[kCategoryLabels[i]] = line(bytes);
  }
  const Json reserved = samples[0].reserved_bytes < 0
                            ? Json()
                            : line([](const MemorySample& sample) { return sample.reserved_bytes; });
  return {{"note",
           fmt::format("Step {} of rank {}, by the host's clock. The run's peak, {}, came {}.",
                       memory.curve.step + 1, rank.rank, marked(memory.peak_allocated_bytes, format_bytes),
                       moment_of(memory.peak.value_or(MemoryPeak{})))},
          {"caveats", split ? "" : "No categories: this trace does not show what each tensor is for."},
          {"times",
           array_of(samples, [](const MemorySample& at) { return static_cast<double>(at.time_ns) / 1e6; })},
          {"layers", layers},
          {"reserved", reserved},
          {"highest", highest},
          {"phases", phases_json(samples)}};
}

}  // namespace

void add_charts(const Report& report, Json& page) {
  add_series(report, page);
  page["waterfall"] = waterfall_json(report);
  page["memory"] = memory_json(report);
}

}  // namespace fastmon
