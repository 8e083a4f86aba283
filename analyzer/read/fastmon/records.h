// Cuts the shim's traces into processes and records, and accounts for what is damaged or missing.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/read/byte_stream.h"
#include "fastmon/trace_format.h"

namespace fastmon {

struct ParsedLine;

struct TraceHeader {
  ProcessInfo process;
  int64_t raw_bytes = 0;  // From the header's end to the summaries. 0: not known.
  std::string step_kernel;
};

struct TraceEnding {
  bool has_trailer = false;
  bool maybe_torn = false;  // It has damage, and may have been read while its last line was replaced.
  int64_t latest_ns = 0;
  trace::Dropped dropped;
  std::vector<Notice> notices;  // Without that of the dropped records.
};

class RecordSink {
 public:
  virtual ~RecordSink() = default;

  // True to pass over the raw records unread.
  virtual bool begin(const TraceHeader& header) = 0;
  virtual void add(Event&& event) = 0;
  virtual void begin_summaries(bool /*all_raw*/) {}
  virtual bool wants_detail(std::string_view why) const = 0;

  // Any record that is no event. False if it is damaged.
  virtual bool add_record(std::string_view /*name*/, const ParsedLine& /*line*/) { return true; }
  virtual void end(TraceEnding ending) = 0;
};

// Nothing if the line is no header of a shim's trace. One that cannot be used gives the defaults.
std::optional<ProcessInfo> parse_header_line(std::string_view line);

// Throws InputError, whose message lacks the path, if nothing is readable. False, after a part has been read,
// if raw records were passed over and the summaries did not follow, as in a file that was edited.
bool read_records(ByteStream& in, const std::string& path, RecordSink& sink);

}  // namespace fastmon
