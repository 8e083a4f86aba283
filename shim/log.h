// The shim's lines on stderr, each with its time, level and rank. They come from the writer thread, where a
// closed or full pipe cannot touch the job.
#pragma once

#include <string_view>

#include "shim/settings.h"

namespace fastmon::shim {

// For the shim's constructor, and for the job's thread that starts the writer.
void remember_stderr();
void prepare_log();

// In one write, which keeps ranks' lines whole. False if descriptor 2 is now a file of the job's own.
bool write_to_stderr(std::string_view text);

// The rank of lines that are about the whole process.
void set_log_rank(int rank);

void log_line(LogLevel level, int rank, std::string_view message);
void log_warning(std::string_view message);
void log_debug(std::string_view message);

}  // namespace fastmon::shim
