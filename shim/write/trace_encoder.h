// Writes events as the lines of a trace.
#pragma once

#include <string>

#include "analyzer/infer/format/record_writer.h"

namespace fastmon::shim {

class TraceEncoder : public trace::RecordWriter {
 public:
  // The base time must be a whole second.
  void add_header(const ProcessInfo& process, const std::string& step_kernel = {});
  void add(const Event& event);
  void add(const trace::Dropped& dropped);
  void add_trailer(int64_t time_ns);
};

}  // namespace fastmon::shim
