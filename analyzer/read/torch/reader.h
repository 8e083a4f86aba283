// Imports the Chrome trace that torch.profiler exports, from PyTorch 1.8 on.
#pragma once

#include <string>

#include "analyzer/read/byte_stream.h"
#include "fastmon/events.h"

namespace fastmon {

// Reads only as far as the first event.
bool is_torch_trace(ByteStream& input);

// Throws InputError, with a message that leaves out the path, if nothing can be read.
void read_torch_trace(ByteStream& input, const std::string& path, EventSink& sink);

}  // namespace fastmon
