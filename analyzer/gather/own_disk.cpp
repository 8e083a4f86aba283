#include "analyzer/gather/own_disk.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "analyzer/infer/hash.h"
#include "analyzer/pack/codec.h"

namespace fastmon {
namespace {

// Nodes cloned from one image have equal names and inodes on disks of their own, but not equal headers too.
uint64_t mark_of(const TraceFile& file) {
  struct stat status = {};
  stat(file.path.c_str(), &status);
  return hash_of(std::hash<std::string>()(identity_of(file)), status.st_ino);
}

}  // namespace

std::string identity_of(const TraceFile& file) {
  // A running job's trace grows between two looks, and its header alone sets it apart.
  const bool named = file.header.source == Source::kShim && file.header.rank;
  return pack::bytes_of(
      ListedTrace{file.path, named ? 0 : file.bytes, named ? 0 : file.modified_ns, file.header});
}

const DiskView& OwnDisk::look() {
  const auto look_at = [&](const std::vector<std::string>& some) {
    try {
      for (const TraceFile& file : find_run(some, 1).traces) view_.key = hash_of(view_.key, mark_of(file));
    } catch (const InputError& error) {
      view_.missing.push_back({some.empty() ? "" : some[0], error.what()});
    }
  };
  if (paths_.empty()) look_at({});
  for (const std::string& path : paths_) look_at({path});
  return view_;
}

DiskListing OwnDisk::list() try {
  std::set<std::string_view> missing;
  for (const SkippedFile& path : view_.missing) missing.insert(path.path);
  std::vector<std::string> present;
  std::ranges::copy_if(paths_, std::back_inserter(present),
                       [&](const std::string& path) { return !missing.contains(path); });
  if (present.empty() && !paths_.empty()) return {};

  FoundTraces found = find_run(present);
  DiskListing listing{.skipped = std::move(found.skipped)};
  for (const TraceFile& file : found.traces) {
    listing.traces.push_back({file.path, file.bytes, file.modified_ns, file.header, file.logged != nullptr});
    if (file.logged) in_logs_[identity_of(file)] = file;
  }
  return listing;
} catch (const InputError& error) {
  return {.error = error.what()};
}

std::vector<FileOutcome> OwnDisk::read(const std::vector<ListedTrace>& traces,
                                       const std::string& step_kernel) {
  if (in_logs_.empty() && std::ranges::any_of(traces, &ListedTrace::in_log)) list();
  std::vector<TraceFile> files;
  files.reserve(traces.size());
  for (const ListedTrace& trace : traces) {
    const auto logged = in_logs_.find(identity_of(trace.file()));
    files.push_back(logged == in_logs_.end() ? trace.file() : logged->second);
  }
  return read_files(files, step_kernel);
}

}  // namespace fastmon
