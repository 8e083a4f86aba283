// Tells what a file is from its content.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "analyzer/read/byte_stream.h"
#include "fastmon/events.h"

namespace fastmon {

class LoggedTrace;

struct TraceFile {
  std::string path;
  int64_t bytes = 0;  // As stored.
  int64_t modified_ns = 0;
  ProcessInfo header;                         // Only the source, except in the shim's traces.
  std::shared_ptr<const LoggedTrace> logged;  // Set if the file is a log, which may hold many traces.
  bool latest_steps_only = false;             // Set by a caller that needs no more.
};

// Throws InputError, with a message that leaves out the path, for anything but a trace.
TraceFile identify_trace(const std::string& path);

// Throws InputError. `bytes_read` grows by what is taken from the disk.
std::unique_ptr<ByteStream> open_shim_trace(const TraceFile& file,
                                            std::atomic<int64_t>* bytes_read = nullptr);

}  // namespace fastmon
