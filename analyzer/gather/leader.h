// The part of the task that prints the report: load_run(), with the files listed and read by all tasks.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "analyzer/gather/partial_result.h"

namespace fastmon {

class Leader {
 public:
  using Complaint = std::function<void(const std::string&)>;

  // `complain` hears of each task that fails.
  Leader(std::map<int, TaskLink> members, std::vector<std::string> paths, Complaint complain);

  // Lets the members go. They stay until now, so that a script's next command starts in all tasks together.
  ~Leader();
  Leader(const Leader&) = delete;
  Leader& operator=(const Leader&) = delete;

  PackedRun load(const std::string& step_kernel);

 private:
  static constexpr int kSelf = -1;

  // The files that some tasks share.
  struct Disk {
    std::vector<int> tasks;  // Those that still answer.
    bool listed = false;
    DiskListing listing;
  };

  void find_disks();
  void list_disks();
  FoundTraces join_listings();
  std::vector<FileOutcome> read(const std::vector<TraceFile>& files, const std::string& step_kernel);

  // Runs `exchange` with the task's link. A task that fails is left out from then on.
  void with_task(int task, const std::function<void(const TaskLink&)>& exchange);

  std::map<int, TaskLink> members_;
  OwnDisk own_disk_;
  Complaint complain_;
  std::vector<Disk> disks_;
  std::map<std::string, std::pair<size_t, const ListedTrace*>> places_;  // By identity: its disk and entry.
  std::string first_missing_;  // What a task said of a path that it lacks.
};

}  // namespace fastmon
