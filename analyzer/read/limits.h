// Input past one of these is refused. They lie well above real use; docs/inputs.md states them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "analyzer/read/input_error.h"

namespace fastmon::limits {

inline constexpr int64_t kFileBytes = int64_t{64} << 30;  // After decompression.
inline constexpr size_t kValueBytes = size_t{64}
                                      << 20;  // One JSON value, such as an event, or one SQLite field.
inline constexpr int kJsonDepth = 128;
inline constexpr int kCompressionLayers = 2;
inline constexpr size_t kFiles = 100'000;
inline constexpr int kFolderDepth = 3;
inline constexpr int64_t kLogSearchBytes = int64_t{256} << 20;  // Before the first summary in a saved log.
inline constexpr int kDevices = 1024;

[[noreturn]] inline void refuse_file_size() {
  throw InputError("it holds more than " + std::to_string(kFileBytes >> 30) +
                   " GiB, the limit for one trace. Record fewer steps");
}

}  // namespace fastmon::limits
