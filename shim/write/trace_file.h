// One process's trace on disk. When it cannot be written it says so once, and takes no more.
#pragma once

#include <memory>
#include <string>

#include "shim/thin/trace_store.h"
#include "shim/write/files.h"
#include "shim/write/launch.h"

namespace fastmon::shim {

class TraceFile final : public TraceStore {
 public:
  // An existing file is never replaced.
  explicit TraceFile(const RunPlace& place);

  // Empty if there is no trace.
  std::string path() const { return file_->is_open() ? file_->path() : ""; }

  int64_t size() const override { return size_; }
  void append(std::string_view lines, std::string_view last_line) override;
  bool overwrite(int64_t at, std::string_view text) override;
  bool replace(int64_t from, int64_t to, std::string_view text) override;

 private:
  bool copy(int64_t from, int64_t to, OwnFile& draft, int64_t draft_offset);
  void restore_last_line();
  void give_up(const std::string& what);

  std::unique_ptr<OwnFile> file_ = std::make_unique<OwnFile>();
  int64_t size_ = 0;
  std::string last_line_;  // As it is in the file, with its spaces.
  bool only_grows_ = false;
};

}  // namespace fastmon::shim
