// The temporary folder that takes all that a guarded job writes.
#pragma once

#include <filesystem>
#include <vector>

#include "estimate/guard/system.h"

namespace fastmon {

// A new private folder, removed with all that it holds, even if this process is killed.
class ScratchFolder {
 public:
  ScratchFolder();  // In TMPDIR.
  explicit ScratchFolder(const std::filesystem::path& within_another);
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder();

  // It has no symbolic links.
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  guard::Descriptor cleaner_;
};

void remove_tree(const std::filesystem::path& top);

// The disk space that the folder takes, with the deleted files of it that these processes hold open.
int64_t disk_usage(const std::filesystem::path& folder, const std::vector<pid_t>& processes);

}  // namespace fastmon
