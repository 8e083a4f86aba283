// The ranks on one clock, and the notes about them.
#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <map>

#include "analyzer/render/export/export.h"
#include "analyzer/render/export/perfetto/rank_tracks.h"
#include "analyzer/render/terminal/sections.h"
#include "analyzer/report/host_clocks.h"
#include "analyzer/report/performance.h"

namespace fastmon {
namespace {

using ClockShifts = std::map<std::string, int64_t>;

int64_t shift_of(const ClockShifts& shifts, const std::string& host) {
  return shifts.contains(host) ? shifts.at(host) : 0;
}

void note_clocks(const Report& report, const ClockShifts& shifts, std::vector<std::string>& notes) {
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
                 const ClockShifts& shifts, TrackWriter& writer) {
  if (notes.empty() && report.warnings.empty() && report.diagnoses.empty()) return;
  const TrackId track = writer.add_track(0, "Notes from fastmon");
  for (const std::string& note : notes) writer.instant(track, {start_ns, start_ns, "note", note});
  for (const Warning& warning : warnings_beside_diagnoses(report))
    writer.instant(track, {start_ns, start_ns, "warning",
                           warning_lead(warning, report.ranks.size()) + " " + warning.message});
  for (const Diagnosis& diagnosis : report.diagnoses) {
    const int64_t time_ns =
        diagnosis.unix_ns ? *diagnosis.unix_ns + shift_of(shifts, diagnosis.host) : start_ns;
    writer.instant(track, {time_ns,
                           time_ns,
                           "diagnosis",
                           diagnosis.title,
                           {{"place", place_of(diagnosis)}, {"evidence", joined(diagnosis.evidence, " ")}}});
  }
}

}  // namespace

std::vector<std::string> write_perfetto(const Report& report, const ReadEvents& read, std::FILE* out) {
  const ClockShifts shifts = host_clock_shifts(report);
  TrackWriter writer(out);
  RawRanks raw;
  std::string held_path;
  MissingKernels missing;
  int64_t all_steps = 0, start_ns = std::numeric_limits<int64_t>::max();
  for (const RankReport& rank : report.ranks) {
    const ProcessInfo& process = rank.result.process;
    if (process.path != held_path) {
      raw = {};
      held_path = process.path;
      read(held_path, raw);
    }
    const int64_t shift_ns = shift_of(shifts, process.host);
    const MissingKernels of_rank = write_rank(writer, report, rank, raw.take(rank.result), shift_ns);
    missing = {missing.steps + of_rank.steps, missing.thinned || of_rank.thinned};
    all_steps += std::ssize(rank.result.steps);
    start_ns = std::min(start_ns, process.base_ns + shift_ns + rank.result.whole.start_ns);
  }
  std::vector<std::string> notes;
  if (report.modelled) notes.emplace_back("The times are modelled, not measured.");
  if (missing.steps > 0) {
    notes.push_back(fmt::format("The traces hold the kernels of {} of the ranks' {}.{}",
                                format_grouped(all_steps - missing.steps), format_plural(all_steps, "step"),
                                missing.thinned ? " FASTMON_DETAIL=full keeps them all." : ""));
  }
  note_clocks(report, shifts, notes);
  write_notes(report, notes, start_ns, shifts, writer);
  return notes;
}

}  // namespace fastmon
