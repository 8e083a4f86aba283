// From files, folders and globs to the traces among them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "analyzer/read/files/trace_file.h"

namespace fastmon {

struct SkippedFile {
  std::string path, reason;
};

struct FoundTraces {
  std::vector<TraceFile> traces;  // Each once, however often it is named.
  std::vector<SkippedFile> skipped;
};

// Looks into a folder's subfolders only if it holds no trace itself. Throws InputError for a path that
// names nothing. Stops once it has found `most`.
FoundTraces find_traces(const std::vector<std::string>& paths, size_t most = SIZE_MAX);

}  // namespace fastmon
