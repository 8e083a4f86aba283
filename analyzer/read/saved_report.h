// Reads what `fastmon report --json` wrote, for a diff.
#pragma once

#include <optional>
#include <string>

#include "analyzer/read/files/trace_file.h"

namespace fastmon {

// Its JSON without the ranks, which are most of it. Nothing if it is no whole JSON object. Throws InputError
// past a limit.
std::optional<std::string> read_saved_report(const TraceFile& file);

}  // namespace fastmon
