#include "analyzer/read/torch/json_scanner.h"

#include <array>
#include <cstring>

#include "analyzer/read/input_error.h"
#include "analyzer/read/limits.h"

namespace fastmon {
namespace {

constexpr size_t kBlockBytes = 256 << 10;

using CharacterSet = std::array<bool, 256>;

constexpr CharacterSet set_of(std::string_view characters) {
  CharacterSet set{};
  for (const char c : characters) set[static_cast<unsigned char>(c)] = true;
  return set;
}

// Each holds the quote, which stands at the buffer's end and so stops every search.
constexpr CharacterSet kStructure = set_of("\"{}[]");
constexpr CharacterSet kStringStops = set_of("\"\\\n");
constexpr CharacterSet kScalarStops = set_of("\",]} \t\r\n");

const char* find(const char* text, const CharacterSet& set) {
  while (!set[static_cast<unsigned char>(*text)]) ++text;
  return text;
}

// A line end closes a string too: the profiler does not always escape the quotes in a name, and the events
// after such a one are still good.
const char* past_string(const char* text, const char* end) {
  while (text < end && *(text = find(text, kStringStops)) == '\\') text += 2;
  return text < end ? text + 1 : nullptr;
}

// Null if the value runs past the end.
const char* past_value(const char* text, const char* end) {
  if (*text == '"') return past_string(text + 1, end);
  if (*text != '{' && *text != '[') return (text = find(text, kScalarStops)) < end ? text : nullptr;
  for (int depth = 0; text && (text = find(text, kStructure)) < end;) {
    const char found = *text++;
    if (found == '"') {
      text = past_string(text, end);
    } else if (found == '}' || found == ']') {
      if (--depth == 0) return text;
    } else if (++depth > limits::kJsonDepth) {
      throw InputError("its JSON is nested deeper than the limit of " + std::to_string(limits::kJsonDepth) +
                       " levels");
    }
  }
  return nullptr;
}

}  // namespace

bool JsonScanner::refill() {
  const size_t kept = end_ - position_;
  if (kept >= limits::kValueBytes) {
    throw InputError("one of its JSON values is larger than the limit of " +
                     std::to_string(limits::kValueBytes >> 20) + " MiB");
  }
  // Doubling keeps the rescans of a long value linear.
  const size_t capacity = std::min(std::max(kBlockBytes, 2 * kept), limits::kValueBytes);
  if (buffer_.size() < capacity + kPadding) buffer_.resize(capacity + kPadding);
  std::memmove(buffer_.data(), buffer_.data() + position_, kept);
  position_ = 0;
  end_ = kept + input_.read(buffer_.data() + kept, capacity - kept);
  buffer_[end_] = '"';
  return end_ > kept;
}

bool JsonScanner::skip_space() {
  for (; position_ < end_ || refill(); ++position_) {
    const char c = buffer_[position_];
    if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return true;
  }
  return false;
}

bool JsonScanner::take(char expected) {
  if (!skip_space() || buffer_[position_] != expected) return false;
  ++position_;
  return true;
}

std::optional<std::string_view> JsonScanner::value() {
  if (!skip_space()) return std::nullopt;
  do {
    const char* start = buffer_.data() + position_;
    const char* end = past_value(start, buffer_.data() + end_);
    if (end == start) break;
    if (end) {
      position_ += static_cast<size_t>(end - start);
      return std::string_view(start, end);
    }
  } while (refill());
  return std::nullopt;
}

std::optional<std::string> JsonScanner::key() {
  while (take(',')) continue;
  const auto text = value();
  if (!text || !text->starts_with('"')) return std::nullopt;
  std::string name(text->substr(1, text->size() - 2));
  if (!take(':')) return std::nullopt;
  return name;
}

}  // namespace fastmon
