// Imports the SQLite export of an Nsight Systems report.
#pragma once

#include <string>

#include "analyzer/read/files/input_file.h"
#include "fastmon/events.h"

namespace fastmon {

// `input` is the file at `path`, which names none on a disk if it came out of an archive or a pipe. Throws
// InputError, with a message that leaves out the path.
void read_nsight_export(InputFile& input, const std::string& path, EventSink& sink, bool on_disk = true);

}  // namespace fastmon
