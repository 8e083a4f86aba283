#include "analyzer/read/fastmon/line_source.h"

#include <algorithm>
#include <cstring>

namespace fastmon {

bool LineSource::next(std::string_view& line) {
  if (ended_) return false;
  too_long_ = false;
  size_t end = rest_.find('\n');
  for (; end == std::string_view::npos && more_; end = rest_.find('\n')) refill();
  ended_ = end == std::string_view::npos;
  line = rest_.substr(0, end);
  rest_.remove_prefix(ended_ ? line.size() : end + 1);
  return true;
}

void LineSource::refill() {
  constexpr size_t kLongestLine = size_t{16} << 20;
  size_t held = rest_.size(), capacity = buffer_.size() - kPaddingBytes;
  if (held > 0) std::memmove(buffer_.data(), rest_.data(), held);
  if (held == kLongestLine) {
    too_long_ = true;
    held = 0;
  } else if (held == capacity) {
    capacity *= 2;
    buffer_.resize(capacity + kPaddingBytes);
  }
  const size_t got = in_.read(buffer_.data() + held, capacity - held);
  more_ = held + got == capacity;
  rest_ = {buffer_.data(), held + got};
}

void LineSource::skip(int64_t bytes) {
  const int64_t held = std::min(bytes, std::ssize(rest_));
  rest_.remove_prefix(static_cast<size_t>(held));
  if (more_ && bytes > held) in_.skip(bytes - held);
}

}  // namespace fastmon
