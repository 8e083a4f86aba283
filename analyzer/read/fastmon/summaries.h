// Makes a process's results from the summaries in its trace, without inference.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "analyzer/read/fastmon/records.h"
#include "analyzer/read/fastmon/step_list.h"

namespace fastmon {

std::string_view text_of(const ParsedLine& line);

class ProcessSummaries {
 public:
  // The steps that it lists without a line of their own come out of `spare_steps`.
  ProcessSummaries(ProcessInfo process, int64_t& spare_steps)
      : process_(std::move(process)), spare_steps_(spare_steps) {}

  // Passes over records that are no summaries. False if the line is damaged.
  bool add(std::string_view name, const ParsedLine& line);
  void add(const Notice& notice);

  std::vector<RankResult> finish(const TraceEnding& ending);

  // Whether the latest snapshot was damaged, so that an older one had to serve.
  bool lost_snapshot() const { return lost_snapshot_; }

 private:
  struct Rank {
    StepList steps;
    RankResult result;
    std::optional<trace::RankLine> snapshot;
    trace::TotalsLine totals;
  };

  Rank* rank_on(int device);
  std::optional<bool> add_steps(std::string_view name, const ParsedLine& line);
  bool add_facts(std::string_view name, const ParsedLine& line);
  bool add_vitals(const ParsedLine& line);
  bool add_snapshot(const ParsedLine& line);
  bool unpack(const trace::SnapshotLine& snapshot);
  void unpack_snapshots();

  ProcessInfo process_;
  int64_t& spare_steps_;
  std::map<int, Rank> ranks_;                   // By device.
  std::vector<trace::SnapshotLine> snapshots_;  // The few that may yet be needed, in order.
  std::vector<Notice> notices_;
  trace::Dropped dropped_;
  bool lost_snapshot_ = false;
};

}  // namespace fastmon
