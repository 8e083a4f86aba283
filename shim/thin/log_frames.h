// Cuts one process's messages into the frames of analyzer/infer/format/log_frame.h.
#pragma once

#include <string>
#include <vector>

#include "fastmon/events.h"

namespace fastmon::shim {

class LogFramer {
 public:
  LogFramer(const ProcessInfo& process, const std::string& step_kernel);

  // Each with its line's end. A log may have lost its start, so every message holds the header.
  std::vector<std::string> frames_of(std::string_view lines);

 private:
  std::string header_, marker_;
  int64_t messages_ = 0;
};

}  // namespace fastmon::shim
