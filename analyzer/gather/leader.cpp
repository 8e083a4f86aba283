#include "analyzer/gather/leader.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

namespace fastmon {

Leader::Leader(std::map<int, TaskLink> members, std::vector<std::string> paths, Complaint complain)
    : members_(std::move(members)), own_disk_(std::move(paths)), complain_(std::move(complain)) {}

Leader::~Leader() {
  for (const auto& [task, link] : members_) {
    try {
      send_message(link, TaskRequest{});
    } catch (const std::exception&) {
      continue;  // Its work is done, so its end changes nothing.
    }
  }
}

void Leader::with_task(int task, const std::function<void(const TaskLink&)>& exchange) {
  const auto member = members_.find(task);
  if (member == members_.end()) return;
  try {
    exchange(member->second);
  } catch (const std::runtime_error& error) {
    complain_("Task " + std::to_string(task) + " failed (" + error.what() +
              "). The others read what they can of its files.");
    members_.erase(member);
    for (Disk& disk : disks_) std::erase(disk.tasks, task);
  }
}

void Leader::find_disks() {
  std::map<uint64_t, size_t> by_key;
  std::map<std::string, size_t> misses;
  size_t views = 0;
  const auto add = [&](int task, const DiskView& view) {
    const auto [entry, fresh] = by_key.try_emplace(view.key, disks_.size());
    if (fresh) disks_.emplace_back();
    disks_[entry->second].tasks.push_back(task);
    ++views;
    for (const SkippedFile& path : view.missing) ++misses[path.path];
    if (first_missing_.empty() && !view.missing.empty()) first_missing_ = view.missing[0].reason;
  };
  const DiskView& own_view = own_disk_.look();
  add(kSelf, own_view);
  for (auto member = members_.begin(); member != members_.end();) {
    const int task = member++->first;
    with_task(task, [&](const TaskLink& link) { add(task, receive_message<DiskView>(link)); });
  }
  // A node may lack a path that others have, but one that all lack is a mistake.
  for (const SkippedFile& path : own_view.missing) {
    if (misses[path.path] >= views) throw InputError(path.reason);
  }
}

// One task lists each disk, so a shared one is not asked by all.
void Leader::list_disks() {
  for (;;) {
    std::vector<std::pair<Disk*, int>> asked;
    for (Disk& disk : disks_) {
      if (!disk.listed && !disk.tasks.empty()) asked.emplace_back(&disk, disk.tasks.front());
    }
    if (asked.empty()) return;
    for (const auto& [disk, task] : asked)
      with_task(task, [](const TaskLink& link) { send_message(link, TaskRequest{TaskRequest::kList}); });
    for (const auto& [listed_disk, task] : asked) {
      const auto keep = [disk = listed_disk](DiskListing listing) {
        disk->listing = std::move(listing);
        disk->listed = true;
      };
      if (task == kSelf) keep(own_disk_.list());
      with_task(task, [&](const TaskLink& link) { keep(receive_message<DiskListing>(link)); });
    }
  }
}

FoundTraces Leader::join_listings() {
  FoundTraces all;
  std::set<std::pair<std::string, std::string>> skipped;
  for (size_t disk = 0; disk < disks_.size(); ++disk) {
    DiskListing& listing = disks_[disk].listing;
    if (!listing.error.empty()) throw InputError(listing.error);
    for (const ListedTrace& trace : listing.traces) {
      if (places_.try_emplace(identity_of(trace.file()), disk, &trace).second)
        all.traces.push_back(trace.file());
    }
    for (SkippedFile& file : listing.skipped) {
      if (skipped.emplace(file.path, file.reason).second) all.skipped.push_back(std::move(file));
    }
  }
  if (all.traces.empty() && all.skipped.empty() && !first_missing_.empty()) throw InputError(first_missing_);
  return all;
}

// In rounds: what a task leaves undone goes to the others that share its disk.
std::vector<FileOutcome> Leader::read(const std::vector<TraceFile>& files, const std::string& step_kernel) {
  std::vector<FileOutcome> outcomes(files.size(), {.error = "the only tasks that could reach it failed"});
  std::vector<size_t> pending(files.size());
  std::iota(pending.begin(), pending.end(), 0);
  while (!pending.empty()) {
    std::map<int, std::vector<size_t>> shares;
    std::vector<size_t> dealt(disks_.size());
    for (const size_t file : std::exchange(pending, {})) {
      const auto [disk, trace] = places_.at(identity_of(files[file]));
      const std::vector<int>& tasks = disks_[disk].tasks;
      if (!tasks.empty()) shares[tasks[trace->in_log ? 0 : dealt[disk]++ % tasks.size()]].push_back(file);
    }
    const auto files_of = [&](int task) {
      std::vector<ListedTrace> own;
      for (const size_t file : shares[task]) own.push_back(*places_.at(identity_of(files[file])).second);
      return own;
    };
    for (const auto& share : shares) {
      with_task(share.first, [&](const TaskLink& link) {
        send_message(link, TaskRequest{TaskRequest::kRead, files_of(share.first), step_kernel});
      });
    }
    for (const auto& share : shares) {
      std::vector<FileOutcome> done;
      if (share.first == kSelf) done = own_disk_.read(files_of(kSelf), step_kernel);
      with_task(share.first,
                [&](const TaskLink& link) { done = receive_outcomes(link, share.second.size()); });
      if (done.empty()) pending.insert(pending.end(), share.second.begin(), share.second.end());
      for (size_t i = 0; i < std::min(done.size(), share.second.size()); ++i)
        outcomes[share.second[i]] = std::move(done[i]);
    }
  }
  return outcomes;
}

PackedRun Leader::load(const std::string& step_kernel) {
  find_disks();
  list_disks();
  RunFiles files = choose_files(join_listings(), own_disk_.paths());
  std::vector<FileOutcome> outcomes = read(files.traces, step_kernel);
  return assemble_run(std::move(files), std::move(outcomes));
}

}  // namespace fastmon
