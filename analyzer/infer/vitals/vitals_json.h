// Vitals as lines of a trace, of a tail file and of a log. docs/post-mortem.md describes them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "analyzer/infer/vitals/vitals.h"

namespace fastmon {

inline constexpr std::string_view kVitalsRecord = "vitals", kBeatRecord = "beat";

// Without the line's end.
std::string vitals_line(const Vitals& vitals);
std::string beat_line(const Heartbeat& heartbeat);

// Absent if the line is damaged.
std::optional<Vitals> parse_vitals(std::string_view line);
std::optional<Heartbeat> parse_beat(std::string_view line);

}  // namespace fastmon
