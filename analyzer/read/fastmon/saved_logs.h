// Finds the traces that jobs sent to their stderr, in saved logs that may hold anything else too.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "analyzer/read/byte_stream.h"
#include "analyzer/read/files/find_traces.h"

namespace fastmon {

// One process's messages, which may come from several files and in any order.
class LoggedTrace {
 public:
  void add_frame(int64_t message, size_t part, size_t parts, std::string_view text);

  // Absent if no message is whole.
  std::optional<ProcessInfo> header() const;

  // As a trace's file would have it.
  std::unique_ptr<ByteStream> open() const;

  int64_t bytes() const { return bytes_; }

  std::string path;  // The first log that it was found in.
  int64_t modified_ns = 0;

 private:
  std::map<int64_t, std::vector<std::string>> messages_;
  int64_t bytes_ = 0;
};

class SavedLogs {
 public:
  // False if the file is no text, or holds no frame near enough to its start.
  bool scan(const std::string& path);

  // Leaves out the processes whose own traces were found, which hold more.
  void add_traces(FoundTraces& found) const;

 private:
  bool scan(ByteStream& in, const std::string& path, int64_t modified_ns);
  bool add_frame(std::string_view text, const std::string& path, int64_t modified_ns);

  std::map<uint64_t, std::shared_ptr<LoggedTrace>> traces_;  // By the number in their frames.
};

}  // namespace fastmon
