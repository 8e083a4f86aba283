// A descriptor that the job opened for reading before it first changed the file leads to the original. These
// are moved to the copy, so that the job sees its own changes through them.
//
// The guard can replace a descriptor only while its process waits in a call. It leaves one alone that shares
// its offset with another, or that holds a lock by flock. It then holds that lock on the copy in its stead.
#pragma once

#include <list>

#include "estimate/guard/call.h"
#include "estimate/guard/overlay.h"
#include "estimate/guard/system.h"

namespace fastmon::guard {

class EarlyReaders {
 public:
  EarlyReaders(Overlay& overlay, const Family& family) : overlay_(overlay), family_(family) {}

  void add_routes(Routes& routes);

  // For each call, before it is answered. No failure of it is the call's.
  void catch_up(const Call& call);

  // Forgets descriptors that were closed, and drops the locks that the job has let go.
  void tidy();

  // The files that a process could go on reading as they were.
  const std::vector<std::string>& stale_files() const { return stale_files_; }

 private:
  struct Reader {
    JobThread process;
    int descriptor;
    bool shared = false;
  };

  struct File {
    FileId original;
    Descriptor copy;
    std::vector<Reader> readers = {};
  };

  void find_readers(const CopiedFile& copied, const Call& call);
  static void move_readers(File& file, const Call& call);

  Overlay& overlay_;
  const Family& family_;
  std::list<File> files_;
  std::vector<std::string> stale_files_;
};

}  // namespace fastmon::guard
