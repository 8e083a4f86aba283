// The end of a thinned trace as a trace of its own, so that watching a run costs the same however long it is.
#pragma once

#include <memory>

#include "analyzer/read/files/trace_file.h"

namespace fastmon {

// Its header, its last few dozen steps and its snapshot. Null where the file has to be read whole.
std::unique_ptr<ByteStream> open_latest_lines(const TraceFile& file);

}  // namespace fastmon
