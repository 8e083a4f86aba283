// The one table of metrics, from which JSON, CSV, Prometheus and `diff` take their names and values.
// To add a metric, add a row in metrics.cpp.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

struct StepGroup;

// Whose metric is read: the job's, one rank's, or that of some of a rank's steps.
struct MetricSource {
  const Report& report;
  const Performance& performance = report.performance;
  const RankReport* rank = nullptr;
  const StepGroup* steps = nullptr;
};

// Where a metric is shown. That also says which parts of a MetricSource its `read` may use.
enum MetricOutput : uint16_t {
  kJsonSummary = 1 << 0,      // The job's.
  kJsonRankSummary = 1 << 1,  // A rank's, as is the next.
  kJsonRankMemory = 1 << 2,
  kJsonStep = 1 << 3,           // One step's, from `performance` alone.
  kCsvColumn = 1 << 4,          // One step's.
  kJobGauge = 1 << 5,           // Prometheus: the job's.
  kRankGauge = 1 << 6,          // A rank's, named "rank_…".
  kRankProgressGauge = 1 << 7,  // The same, but read from the end of the trace at every update of --follow.
  kRecentGauge = 1 << 8,        // Of a rank's latest steps, named "rank_recent_…".
  kDiffRow = 1 << 9,            // The job's. It needs kJsonSummary too, since `diff` reads saved reports.
};

enum class Unit : uint8_t { kSeconds, kRate, kTflopsPerSecond, kFraction, kBytes, kCount };

struct Metric {
  const char* key;  // In JSON and CSV.
  Unit unit;
  unsigned outputs;                          // Of MetricOutput.
  Utilization (*read)(const MetricSource&);  // Only a fraction may come as a range.

  // In base units, as Prometheus wants them.
  struct Gauge {
    const char *name = "", *help = "";
  } gauge;

  struct DiffRow {
    const char* label = "";
    bool more_is_better = false;
    std::string_view
        check;  // Its name for --fail-on. Of several with one name, the first that is known counts.
  } diff;
};

// In the table's order.
const std::vector<const Metric*>& metrics_in(MetricOutput output);

// The parts that add up to a step. JSON and CSV put "_s" after the name.
struct StepPart {
  const char* name;
  double TimeSplit::*time_s;
};

inline constexpr auto kStepParts =
    std::to_array<StepPart>({{"compute", &TimeSplit::compute_s},
                             {"exposed_communication", &TimeSplit::exposed_communication_s},
                             {"copy", &TimeSplit::copy_s},
                             {"idle", &TimeSplit::idle_s}});

}  // namespace fastmon
