// How a job's processes tell `fastmon run` of their traces. Each adds one entry, ended by a zero byte, to a
// list: its trace's path, nothing if it could not write one, or kNotPreloaded.
#pragma once

#include <string_view>

namespace fastmon::trace_list {

// A temporary file, which outlives a trace folder that the job deletes.
inline constexpr const char* kLocalVariable = "FASTMON_TRACE_LIST";
// A path in the trace folder, for processes that lack the first, as on another machine. They make the file.
inline constexpr const char* kSharedVariable = "FASTMON_SHARED_TRACE_LIST";

inline constexpr std::string_view kNotPreloaded = "not preloaded";

}  // namespace fastmon::trace_list
