// A stream's lines, in a buffer that has room for simdjson to read past their ends.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "analyzer/read/byte_stream.h"

namespace fastmon {

class LineSource {
 public:
  static constexpr size_t kPaddingBytes = 64;

  explicit LineSource(ByteStream& in) : in_(in) {}

  // False at the end. A line of many megabytes, such as the zeros that a crashed file system leaves, loses
  // its start. The last line has no line end, and may be empty.
  bool next(std::string_view& line);
  bool at_last_line() const { return ended_; }
  bool line_was_too_long() const { return too_long_; }

  void skip(int64_t bytes);

 private:
  void refill();

  ByteStream& in_;
  std::vector<char> buffer_ = std::vector<char>((size_t{64} << 10) + kPaddingBytes);
  std::string_view rest_;
  bool more_ = true, ended_ = false, too_long_ = false;
};

}  // namespace fastmon
