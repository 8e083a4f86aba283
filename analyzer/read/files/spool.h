// Holds the files that came out of archives and pipes, since a trace is opened more than once.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "analyzer/read/byte_stream.h"

namespace fastmon {

// They lie in one nameless file in TMPDIR, which goes when the process does.
class Spool {
 public:
  Spool() = default;
  ~Spool();
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;

  // Returns its size. Throws InputError.
  int64_t add(const std::string& path, ByteStream& content);

  // Gives the room back. Only for the file that was added last.
  void remove(const std::string& path);

  bool contains(const std::string& path) const { return files_.contains(path); }
  int64_t size_of(const std::string& path) const { return files_.at(path).end - files_.at(path).start; }
  std::unique_ptr<ByteStream> open(const std::string& path, std::atomic<int64_t>* bytes_read) const;

 private:
  struct Extent {
    int64_t start = 0, end = 0;
  };

  int descriptor_ = -1;
  int64_t end_ = 0;
  std::map<std::string, Extent> files_;
};

}  // namespace fastmon
