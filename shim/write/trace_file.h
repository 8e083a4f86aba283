// One process's trace on disk. When it cannot be written it says so once, and takes no more.
#pragma once

#include <sys/types.h>

#include <string>

#include "shim/write/launch.h"
#include "shim/write/trace_encoder.h"

namespace fastmon::shim {

class TraceFile {
 public:
  // Creates it, with its header. An existing file is never replaced.
  TraceFile(const RunPlace& place, int64_t budget_bytes);

  void add(const Event& event);
  void add(const trace::Dropped& dropped);
  void flush();
  void finish(int64_t time_ns);

 private:
  void create(const RunPlace& place);
  bool regain_descriptor();
  void stop_at_budget(int64_t time_ns);
  void give_up(const std::string& what);

  TraceEncoder encoder_;
  std::string path_;
  int descriptor_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;
  int64_t budget_bytes_, written_bytes_ = 0;
};

}  // namespace fastmon::shim
