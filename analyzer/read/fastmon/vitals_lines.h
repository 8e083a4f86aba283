// Reads the lines of vitals, from a trace, a tail file or a log.
#pragma once

#include <optional>
#include <string_view>

#include "analyzer/infer/vitals/vitals.h"

namespace fastmon {

// Absent if the line is damaged, or is another record.
std::optional<Vitals> parse_vitals(std::string_view line);
std::optional<Heartbeat> parse_beat(std::string_view line);

}  // namespace fastmon
