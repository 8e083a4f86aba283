// Spells events as the lines of a trace.
#pragma once

#include <string_view>
#include <vector>

#include "fastmon/trace_format.h"

namespace fastmon::shim {

class TraceEncoder {
 public:
  // The base time must be a whole second.
  void add_header(const ProcessInfo& process, const std::string& step_kernel = {});
  void add(const Event& event);
  void add(const trace::Dropped& dropped);
  void add_trailer(int64_t time_ns);

  // Any record, with the fields of other parts on its line. It is defined in trace_line.h.
  template <typename Kind, typename... Parts>
  void add_record(const Kind& record, const Parts&... parts);

  std::string_view text() const { return {buffer_.data(), size_}; }
  void clear() { size_ = 0; }

 private:
  class Line;

  std::vector<char> buffer_;
  size_t size_ = 0;
};

}  // namespace fastmon::shim
