// How a trace's lines travel through a job's log. Each message is packed, and cut into frames of one line:
//
//   [fastmon-trace PROCESS MESSAGE PART of PARTS] TEXT
#pragma once

#include <cstddef>
#include <string_view>

namespace fastmon::trace {

inline constexpr std::string_view kFrameMarker = "[fastmon-trace ";

// With its marker, a frame stays below the 1,024 bytes at which srun breaks a line.
inline constexpr size_t kFrameTextBytes = 900;

// Log collectors that write JSON may escape a slash, so this stands for it.
inline constexpr char kFrameSlash = '_';
inline constexpr std::string_view kFrameAlphabet =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+_=";

}  // namespace fastmon::trace
