#include "shim/thin/log_frames.h"

#include <algorithm>
#include <charconv>
#include <chrono>

#include "analyzer/infer/format/log_frame.h"
#include "analyzer/infer/format/packed_text.h"
#include "analyzer/infer/hash.h"
#include "shim/write/trace_encoder.h"

namespace fastmon::shim {

LogFramer::LogFramer(const ProcessInfo& process, const std::string& step_kernel) {
  TraceEncoder encoder;
  encoder.add_header(process, step_kernel);
  header_ = encoder.text();
  // Containers may agree in all that a header says.
  const uint64_t name =
      hash_of(std::hash<std::string>{}(header_), std::chrono::steady_clock::now().time_since_epoch().count());
  char digits[16];
  marker_.append(trace::kFrameMarker)
      .append(digits, std::to_chars(digits, std::end(digits), name >> 16, 16).ptr);
}

std::vector<std::string> LogFramer::frames_of(std::string_view lines) {
  std::string packed =
      pack_text(std::string(header_).append(lines).append(lines.ends_with('\n') ? "" : "\n"));
  std::ranges::replace(packed, '/', trace::kFrameSlash);
  const std::string message = marker_ + " " + std::to_string(messages_++) + " ";
  std::vector<std::string> frames((packed.size() + trace::kFrameTextBytes - 1) / trace::kFrameTextBytes);
  for (size_t part = 0; part < frames.size(); ++part) {
    frames[part] = message + std::to_string(part + 1) + " of " + std::to_string(frames.size()) + "] " +
                   packed.substr(part * trace::kFrameTextBytes, trace::kFrameTextBytes) + "\n";
  }
  return frames;
}

}  // namespace fastmon::shim
