// Decides each of the job's file calls. An existing file of the user's is never touched: the job gets a
// private copy, or is told that the file is deleted, and so runs on as it would have.
#pragma once

#include <map>
#include <set>

#include "analyzer/guard/file_calls.h"
#include "analyzer/guard/job_guard.h"
#include "analyzer/guard/places.h"

namespace fastmon {

class FileKeeper {
 public:
  explicit FileKeeper(GuardOptions options);

  CallAnswer answer(const FileCall& call);

  // Whether the job's view differs from the disk, so that its reads need answers too.
  bool hides_changes() const { return !copies_.empty() || !deleted_.empty(); }

  const std::optional<std::string>& stopped_at() const { return stopped_at_; }

  GuardOutcome finish();

 private:
  enum class Save : uint8_t { kNone, kDiscard, kStop };

  CallAnswer read(const FileCall& call) const;
  CallAnswer write(const FileCall& call);
  CallAnswer write_to_copy(const FileCall& call);
  CallAnswer make(const FileCall& call);
  CallAnswer remove(const FileCall& call);
  CallAnswer rename(const FileCall& call);
  CallAnswer pretend_to_rename(const FileCall& call);
  CallAnswer hear(const FileCall& call);

  bool exists_for_job(const std::string& path) const;
  bool is_kept(const std::string& path) const;
  bool is_hidden(const std::string& path) const;
  void note_made(const std::string& path, bool discard);
  void pretend_to_delete(const std::string& path);
  const std::string& new_copy(const std::string& path);

  Save begin_save(const std::string& path);
  Save save_by_name(const FileCall& call, const std::string& path);

  GuardOptions options_;
  FilePlaces places_;
  std::map<std::string, bool> made_;           // By the job; true for what is to be discarded.
  std::map<std::string, std::string> copies_;  // What the job gets in place of a path.
  std::set<std::string> deleted_;              // As far as the job knows.
  std::set<pid_t> saving_;                     // Threads within a save that is to be discarded.
  std::set<std::string> discarded_, kept_, refused_;
  std::optional<std::string> stopped_at_;
  std::string copies_folder_;
  uint64_t copies_made_ = 0;
};

}  // namespace fastmon
