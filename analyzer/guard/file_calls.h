// The job's system calls on paths, as seccomp hands them to the guard.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>

namespace fastmon {

struct FileCall {
  enum Kind : uint8_t { kOpen, kStat, kTruncate, kUnlink, kRmdir, kMkdir, kLink, kRename };
  Kind kind = kOpen;
  pid_t thread = 0;
  std::string path;    // Absolute, with the symbolic links resolved that the call would follow.
  std::string target;  // The new name, in a rename.
  int flags = 0;       // Of an open or a rename.
  off_t length = 0;    // Of a truncation.
};

struct CallAnswer {
  enum Kind : uint8_t {
    kAllow,    // The kernel carries the call out.
    kReturn,   // It returns `error`, or succeeds, having done nothing.
    kUseCopy,  // An open, a stat or a truncation acts on `copy` instead.
    kHold,     // It never returns.
  };
  Kind kind = kAllow;
  int error = 0;
  std::string copy;
};

// Opening a path under this one is a message from the saves.py in each Python of the job.
inline constexpr std::string_view kGuardMessages = "/proc/fastmon-guard/";

bool opens_for_writing(int flags);

// Filters this thread and all that descend from it. Returns the descriptor on which their calls arrive, or
// -1.
int install_file_filter();

// Takes one call and answers it. Calls that only read are allowed unseen, unless `with_reads`.
void answer_file_call(int listener, bool with_reads,
                      const std::function<CallAnswer(const FileCall&)>& decide);

}  // namespace fastmon
