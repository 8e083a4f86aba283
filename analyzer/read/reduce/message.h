// What `fastmon reduce` says to `fastmon report`. It is no stored format: both must be of one release.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/read/files/find_traces.h"
#include "analyzer/read/read_files.h"

namespace fastmon {

// One `fastmon reduce`, and its place among those that a launcher started.
struct Reducer {
  std::string node;
  std::string launch;     // The same for all tasks of one srun or mpirun.
  std::string node_list;  // Of that launch, as Slurm writes it. Empty if not known.
  int task = 0, tasks = 1;
  std::string step_kernel;
};

// What it found beside traces.
struct SearchOutcome {
  std::optional<int64_t> traces;    // Nothing if it left the search to others that share its files.
  std::vector<SkippedFile> absent;  // The paths that name nothing there.
  std::vector<SkippedFile> skipped;
  std::vector<Notice> notices;
};

struct ReducedTrace {
  FileOutcome outcome;
  std::string step_kernel;
};

struct ReducerMessage {
  Reducer sender;
  std::optional<SearchOutcome> search;  // In its last message.
  std::vector<TraceFile> traces;        // Each has `reduced`.
  bool other_release = false;           // Then only the sender's node is known.
};

class MessageWriter {
 public:
  explicit MessageWriter(Reducer sender, std::FILE* out);

  // Each may write a message, and then throws std::system_error.
  void add(const TraceFile& file, const FileOutcome& outcome);
  void flush(const std::optional<SearchOutcome>& search = {});

 private:
  Reducer sender_;
  std::FILE* out_;
  uint64_t id_;
  uint32_t messages_ = 0;
  std::vector<std::string> traces_;
  size_t held_bytes_ = 0;
};

// Nothing if it is damaged.
std::optional<ReducerMessage> parse_message(std::string_view compressed);

}  // namespace fastmon
