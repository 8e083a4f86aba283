// Tells what a file is from its content.
#pragma once

#include <cstdint>
#include <string>

#include "fastmon/events.h"

namespace fastmon {

struct TraceFile {
  std::string path;
  int64_t bytes = 0;  // As stored.
  int64_t modified_ns = 0;
  ProcessInfo header;  // Only the source, except in the shim's traces.
};

// Throws InputError, with a message that leaves out the path, for anything but a trace.
TraceFile identify_trace(const std::string& path);

}  // namespace fastmon
