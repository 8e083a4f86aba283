// Spells events as the lines of a trace.
#pragma once

#include <string_view>
#include <vector>

#include "fastmon/trace_format.h"

namespace fastmon::shim {

class TraceEncoder {
 public:
  // The base time must be a whole second.
  void add_header(const ProcessInfo& process);
  void add(const Event& event);
  void add(const trace::Dropped& dropped);
  void add_trailer(int64_t time_ns);

  std::string_view text() const { return {buffer_.data(), size_}; }
  void clear() { size_ = 0; }

 private:
  class Line;

  std::vector<char> buffer_;
  size_t size_ = 0;
};

}  // namespace fastmon::shim
