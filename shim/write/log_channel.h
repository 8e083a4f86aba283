// Sends a trace's lines to stderr too, for jobs whose disk dies with them. `fastmon report` reads the saved
// log. Any thread may call these. They do nothing until the channel is open, and never wait for a stuck
// reader.
#pragma once

#include <string_view>

#include "fastmon/events.h"

namespace fastmon::shim {

void open_log_channel(const ProcessInfo& process, const std::string& step_kernel);

// Whole lines. They wait in a queue while stderr is slow, and the oldest are lost if it stays so.
void send_to_log(std::string_view lines);

// Writes what stderr has room for. True if nothing is left.
bool drain_log_channel();

}  // namespace fastmon::shim
