// Reads the traces that the shim writes.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "analyzer/read/byte_stream.h"
#include "fastmon/events.h"

namespace fastmon {

// `head` is the start of a file. Nothing if that is not a shim's trace.
std::optional<ProcessInfo> read_fastmon_header(std::string_view head);

// Throws InputError, whose message lacks the path, if nothing is readable. Other damage becomes a Notice.
void read_fastmon_trace(ByteStream& in, const std::string& path, EventSink& sink);

}  // namespace fastmon
