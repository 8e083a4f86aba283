// Cuts a JSON stream into values without parsing them, so that a trace of any size needs one small buffer
// and a broken event spoils no other.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "analyzer/read/byte_stream.h"

namespace fastmon {

class JsonScanner {
 public:
  // This many readable bytes follow each value, as simdjson needs.
  static constexpr size_t kPadding = 64;

  explicit JsonScanner(ByteStream& input) : input_(input) {}

  // Consumes the next character, past white space, if it is this one.
  bool take(char expected);

  // The next value's text, valid until the next call. Nothing if the stream ends first or no value starts
  // here. Throws InputError past the limits on size and nesting.
  std::optional<std::string_view> value();

  // Consumes `"key":` and any comma before it.
  std::optional<std::string> key();

 private:
  bool skip_space();
  bool refill();

  ByteStream& input_;
  std::vector<char> buffer_;
  size_t position_ = 0, end_ = 0;
};

}  // namespace fastmon
