// The tail file: JSON Lines of a fixed size, padded with spaces, beside a process's trace.
//
// The heartbeat comes first. Two slots follow, which are rewritten in turn, front to back. A kill in
// mid-write leaves a slot whose first and last lines differ in number, and the other slot whole.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "fastmon/trace_format.h"

namespace fastmon::trace {

inline constexpr std::string_view kTailExtension = ".tail";
inline constexpr size_t kTailBeatBytes = 4096, kTailSlotBytes = 32768;
inline constexpr size_t kTailBytes = kTailBeatBytes + 2 * kTailSlotBytes;

// The shim cuts the file to this size when the disk refuses a write. That takes no room, and it tells a
// reader that the missing heartbeat is no sign of a death.
inline constexpr size_t kAbandonedTailBytes = 1;

// Each is followed by the slot's number and a closing brace.
inline constexpr std::string_view kSlotBegins = R"({"e":"slot","n":)", kSlotEnds = R"({"e":"slot_end","n":)";

// Whatever follows the extension, as when the trace has been compressed, is dropped with it.
inline std::string tail_path_of(std::string_view trace_path) {
  const size_t extension = trace_path.find(kExtension, trace_path.rfind('/') + 1);
  return std::string(trace_path.substr(0, extension)).append(kTailExtension);
}

}  // namespace fastmon::trace
