// Each rank as a process with its steps, collectives, streams and memory.
#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <map>

#include "analyzer/merge/host_clocks.h"
#include "analyzer/merge/performance.h"
#include "analyzer/merge/step_figures.h"
#include "analyzer/render/export/export.h"
#include "analyzer/render/export/perfetto/raw_rank.h"
#include "analyzer/render/export/perfetto/track_writer.h"
#include "analyzer/render/names.h"
#include "analyzer/render/terminal/sections.h"

namespace fastmon {
namespace {

// Under its own name only if it is exact, so that no query takes a bound for the figure.
template <typename Number>
void add_figure(SliceArguments& arguments, const std::string& name, const Figure<Number>& figure) {
  if (!figure.value) return;
  arguments.emplace_back(figure.exact() ? name : name + "_" + name_of(figure.certainty), *figure.value);
}

SliceArguments arguments_of(const StepGroup& step) {
  const Utilization& mfu = step.performance.throughput.mfu;
  SliceArguments arguments;
  add_figure(arguments, "mfu", mfu);
  if (mfu.range) {
    add_figure<double>(arguments, "mfu", {mfu.range->low, Certainty::kLowerBound});
    add_figure<double>(arguments, "mfu", {mfu.range->high, Certainty::kUpperBound});
  }
  add_figure(arguments, "model_flops", step.model_flops);
  add_figure(arguments, "tokens", step.tokens);
  add_figure(arguments, "peak_allocated_bytes", step.peak_allocated_bytes);
  const std::string caveats = Reasons().of(step.performance.step_time_s).of(mfu).text();
  if (!caveats.empty()) arguments.emplace_back("caveats", caveats);
  return arguments;
}

template <typename Item>
bool any_within(const std::vector<Item>& items, int64_t Item::*time_ns, int64_t start_ns, int64_t end_ns) {
  const auto first = std::ranges::lower_bound(items, start_ns, {}, time_ns);
  return first != items.end() && *first.*time_ns < end_ns;
}

class RankTracks {
 public:
  RankTracks(TrackWriter& writer, const Report& report, const RankReport& rank, RawRank raw, int64_t shift_ns)
      : writer_(writer),
        report_(report),
        rank_(rank),
        raw_(std::move(raw)),
        base_ns_(rank.result.process.base_ns + shift_ns),
        // Process 0 is the kernel's idle task to Perfetto.
        process_(writer.add_process(rank.rank + 1, title())) {}

  // Returns the number of steps whose kernels the trace does not hold.
  int64_t write() {
    write_steps();
    write_collectives();
    write_streams();
    write_memory();
    return std::ssize(bare_steps_);
  }

 private:
  std::string title() const {
    return joined({fmt::format("Rank {}", rank_.rank), rank_.result.process.host, rank_.result.device.name,
                   report_.modelled ? "modelled times" : ""});
  }

  void write_steps() {
    TrackLanes lanes(writer_, process_, "Steps");
    for_each_step(report_, rank_, [&](const StepGroup& step) {
      const std::string name = fmt::format("Step {}{}", step.first + 1,
                                           step.warmup    ? " (warm-up)"
                                           : step.partial ? " (cut)"
                                                          : "");
      TrackSlice slice{base_ns_ + step.start_ns, base_ns_ + step.end_ns, "step", name, arguments_of(step)};
      if (!any_within(raw_.work, &GpuTime::start_ns, step.start_ns, step.end_ns)) {
        bare_steps_.push_back(step.first - rank_.result.first_step);
        slice.arguments.emplace_back("kernels", "not in the trace");
      }
      lanes.add(slice);
      if (step.peak_allocated_bytes.value)
        step_peaks_.push_back({step.start_ns, *step.peak_allocated_bytes.value});
      if (step.peak_reserved_bytes.value)
        step_reserves_.push_back({step.start_ns, *step.peak_reserved_bytes.value});
    });
    TrackLanes pauses(writer_, process_, "Pauses");
    for (const Pause& pause : rank_.result.pauses)
      pauses.add({base_ns_ + pause.start_ns, base_ns_ + pause.end_ns, "pause", "Pause"});
  }

  void write_collectives() {
    std::vector<std::pair<const Lane*, LaneRun>> runs;
    for (const Lane& lane : rank_.result.lanes) {
      for (const LaneRun& run : lane.runs) {
        if (run.duration_ns > 0) runs.emplace_back(&lane, run);
      }
    }
    std::ranges::stable_sort(
        runs, {}, [](const auto& entry) { return entry.second.end_ns - entry.second.duration_ns; });
    TrackLanes lanes(writer_, process_, "Collectives");
    for (const auto& [lane, run] : runs) {
      TrackSlice slice{base_ns_ + run.end_ns - run.duration_ns, base_ns_ + run.end_ns, "collective",
                       name_of(lane->kind)};
      if (run.bytes >= 0) slice.arguments.emplace_back("bytes", run.bytes);
      if (run.type != DataType::kUnknown)
        slice.arguments.emplace_back("type", std::string(name_of(run.type)));
      if (lane->channel.size > 0) slice.arguments.emplace_back("ranks", int64_t{lane->channel.size});
      if (lane->channel.hash)
        slice.arguments.emplace_back("communicator", fmt::format("{:x}", *lane->channel.hash));
      if (run.sequence >= 0) slice.arguments.emplace_back("sequence", run.sequence);
      lanes.add(slice);
    }
  }

  void write_streams() {
    std::ranges::stable_sort(raw_.work, {}, &GpuTime::stream);
    std::optional<TrackLanes> lanes;
    for (size_t i = 0; i < raw_.work.size(); ++i) {
      const GpuTime& work = raw_.work[i];
      if (i == 0 || work.stream != raw_.work[i - 1].stream)
        lanes.emplace(writer_, process_, fmt::format("Stream {}", work.stream));
      const KernelInfo& kernel = (*raw_.kernels)[work.kernel];
      TrackSlice slice{base_ns_ + work.start_ns, base_ns_ + work.end_ns, "kernel", kernel.short_name};
      if (work.kind == LaunchKind::kKernel) {
        if (kernel.short_name.empty()) slice.name = "unnamed kernel";
        slice.arguments = {{"name", kernel.name}, {"class", std::string(name_of(kernel.kind))}};
      } else {
        slice.category = slice.name = work.kind == LaunchKind::kCopy     ? "copy"
                                      : work.kind == LaunchKind::kMemset ? "memset"
                                                                         : "graph";
      }
      lanes->add(slice);
    }
  }

  void write_counter(std::string_view name, const std::vector<MemoryLevel>& levels) {
    if (levels.empty()) return;
    const TrackId counter = writer_.add_byte_counter(process_, name);
    for (const MemoryLevel& level : levels) writer_.count(counter, base_ns_ + level.time_ns, level.bytes);
  }

  void write_memory() {
    write_counter("Allocated", raw_.allocated);
    write_counter("Reserved", raw_.reserved);
    write_counter("Allocated since the trace began", raw_.grown);
    write_counter("Taken from the driver", raw_.from_driver);
    write_counter("Peak allocated in the step", step_peaks_);
    write_counter("Peak reserved in the step", step_reserves_);
  }

  TrackWriter& writer_;
  const Report& report_;
  const RankReport& rank_;
  RawRank raw_;
  const int64_t base_ns_;
  const TrackId process_;
  std::vector<int64_t> bare_steps_;  // Indices of those without kernels.
  std::vector<MemoryLevel> step_peaks_, step_reserves_;
};

void note_clocks(const Report& report, const std::map<std::string, int64_t>& shifts,
                 std::vector<std::string>& notes) {
  int64_t moved = 0, furthest_ns = 0;
  for (const auto& [host, shift_ns] : shifts) {
    moved += shift_ns != 0 ? 1 : 0;
    furthest_ns = std::max(furthest_ns, std::abs(shift_ns));
  }
  if (moved > 0) {
    notes.push_back(fmt::format("The times of {} are moved by up to {}, so that collectives end together.",
                                format_plural(moved, "host"), format_duration(seconds(furthest_ns))));
  }
  if (!std::ranges::all_of(report.ranks,
                           [&](const RankReport& rank) { return shifts.contains(rank.result.process.host); }))
    notes.emplace_back("Some hosts' clocks could not be compared, and are taken as they were recorded.");
}

void write_notes(const Report& report, const std::vector<std::string>& notes, int64_t start_ns,
                 TrackWriter& writer) {
  if (notes.empty() && report.warnings.empty() && report.diagnoses.empty()) return;
  const TrackId track = writer.add_track(0, "Notes from fastmon");
  for (const std::string& note : notes) writer.instant(track, {start_ns, start_ns, "note", note});
  for (const Warning& warning : report.warnings)
    writer.instant(track, {start_ns, start_ns, "warning",
                           warning_lead(warning, report.ranks.size()) + " " + warning.message});
  for (const Diagnosis& diagnosis : report.diagnoses) {
    const int64_t time_ns = diagnosis.unix_ns.value_or(start_ns);
    writer.instant(track, {time_ns,
                           time_ns,
                           "diagnosis",
                           diagnosis.title,
                           {{"place", place_of(diagnosis)}, {"evidence", joined(diagnosis.evidence, " ")}}});
  }
}

}  // namespace

std::vector<std::string> write_perfetto(const Report& report, const ReadEvents& read, std::FILE* out) {
  const std::map<std::string, int64_t> shifts = host_clock_shifts(report);
  TrackWriter writer(out);
  RawRanks raw;
  std::string held_path;
  int64_t bare_steps = 0, all_steps = 0, start_ns = std::numeric_limits<int64_t>::max();
  for (const RankReport& rank : report.ranks) {
    const ProcessInfo& process = rank.result.process;
    if (process.path != held_path) {
      raw = {};
      held_path = process.path;
      read(held_path, raw);
    }
    const int64_t shift_ns = shifts.contains(process.host) ? shifts.at(process.host) : 0;
    bare_steps += RankTracks(writer, report, rank, raw.take(rank.result), shift_ns).write();
    all_steps += std::ssize(rank.result.steps);
    start_ns = std::min(start_ns, process.base_ns + shift_ns + rank.result.whole.start_ns);
  }
  std::vector<std::string> notes;
  if (report.modelled) notes.emplace_back("The times are modelled, not measured.");
  if (bare_steps > 0) {
    notes.push_back(
        fmt::format("The traces hold the kernels of {} of the ranks' {}. FASTMON_DETAIL=full keeps them all.",
                    format_grouped(all_steps - bare_steps), format_plural(all_steps, "step")));
  }
  note_clocks(report, shifts, notes);
  write_notes(report, notes, start_ns, writer);
  return notes;
}

}  // namespace fastmon
