// The files that one task can reach: what it tells the leader of them, and their reduction.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "analyzer/read/load_run.h"

namespace fastmon {

// A TraceFile as it goes between tasks.
struct ListedTrace {
  std::string path;
  int64_t bytes = 0, modified_ns = 0;
  ProcessInfo header;
  bool in_log = false;  // Only a task that has listed the disk can read it.

  TraceFile file() const { return {path, bytes, modified_ns, header}; }
};

// Nodes' own disks may hold other files under one path, and one file may be seen from several nodes.
std::string identity_of(const TraceFile& file);

// What the paths lead to, at a glance.
struct DiskView {
  uint64_t key = 0;                  // Equal for tasks that see the same files.
  std::vector<SkippedFile> missing;  // The paths that name nothing there.
};

struct DiskListing {
  std::vector<ListedTrace> traces;
  std::vector<SkippedFile> skipped;
  std::string error;
};

class OwnDisk {
 public:
  explicit OwnDisk(std::vector<std::string> paths) : paths_(std::move(paths)) {}

  const std::vector<std::string>& paths() const { return paths_; }

  // Opens only the first trace under each path, since every task does it. Comes before the others.
  const DiskView& look();

  DiskListing list();
  std::vector<FileOutcome> read(const std::vector<ListedTrace>& traces, const std::string& step_kernel);

 private:
  std::vector<std::string> paths_;
  DiskView view_;
  std::map<std::string, TraceFile> in_logs_;  // By identity.
};

}  // namespace fastmon
