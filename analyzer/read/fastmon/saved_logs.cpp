#include "analyzer/read/fastmon/saved_logs.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "analyzer/read/fastmon/line_source.h"
#include "analyzer/read/fastmon/records.h"
#include "analyzer/read/files/input_file.h"
#include "analyzer/read/limits.h"
#include "analyzer/summary/log_frame.h"
#include "analyzer/summary/packed_text.h"

namespace fastmon {
namespace {

// Takes a number and what must follow it.
template <typename Number>
bool take(std::string_view& text, Number& number, std::string_view then, int base = 10) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
  text.remove_prefix(static_cast<size_t>(end - text.begin()));
  if (error != std::errc{} || !text.starts_with(then)) return false;
  text.remove_prefix(then.size());
  return true;
}

// Each begins with the process's header. Nothing if a frame is lost or damaged.
std::optional<std::string> lines_of(const std::vector<std::string>& frames) {
  std::string packed;
  for (const std::string& frame : frames) packed += frame;
  return unpack_text(packed);
}

class MessageStream final : public ByteStream {
 public:
  using Messages = std::map<int64_t, std::vector<std::string>>;

  explicit MessageStream(const Messages& messages) : next_(messages.begin()), end_(messages.end()) {}

  size_t read(char* buffer, size_t size) override {
    size_t filled = 0;
    while (filled < size && (!rest_.empty() || next_ != end_)) {
      if (rest_.empty()) unpack_next();
      const size_t copied = rest_.copy(buffer + filled, size - filled);
      rest_.remove_prefix(copied);
      filled += copied;
    }
    return filled;
  }

 private:
  void unpack_next() {
    rest_ = text_ = lines_of((next_++)->second).value_or("");
    if (text_.empty()) return;
    const size_t body = text_.find('\n') + 1;
    rest_ = std::exchange(begun_, true) ? rest_.substr(body) : text_.insert(body, "{\"e\":\"summaries\"}\n");
  }

  Messages::const_iterator next_, end_;
  std::string text_;
  std::string_view rest_;
  bool begun_ = false;
};

}  // namespace

void LoggedTrace::add_frame(int64_t message, size_t part, size_t parts, std::string_view text) {
  std::vector<std::string>& frames = messages_[message];
  frames.resize(std::max(frames.size(), std::min(part, parts)));
  // One copy of a log may have been cut in the middle of a frame.
  if (text.size() > frames[part - 1].size()) frames[part - 1] = text;
  bytes_ += std::ssize(text);
}

std::optional<ProcessInfo> LoggedTrace::header() const {
  for (const auto& [number, frames] : messages_) {
    if (const std::optional<std::string> lines = lines_of(frames))
      return parse_header_line(std::string_view(*lines).substr(0, lines->find('\n')));
  }
  return std::nullopt;
}

std::unique_ptr<ByteStream> LoggedTrace::open() const { return std::make_unique<MessageStream>(messages_); }

bool SavedLogs::add_frame(std::string_view text, const std::string& path, int64_t modified_ns) {
  constexpr size_t kMostParts = 1 << 14;
  uint64_t process = 0;
  int64_t message = 0;
  size_t part = 0, parts = 0;
  if (!take(text, process, " ", 16) || !take(text, message, " ") || !take(text, part, " of ") ||
      !take(text, parts, "] ") || part == 0 || part > parts || parts > kMostParts)
    return false;
  std::shared_ptr<LoggedTrace>& trace = traces_[process];
  if (!trace) (trace = std::make_shared<LoggedTrace>())->path = path;
  trace->modified_ns = std::max(trace->modified_ns, modified_ns);
  text = text.substr(0, trace::kFrameTextBytes);
  std::string packed(text.substr(0, text.find_first_not_of(trace::kFrameAlphabet)));
  std::ranges::replace(packed, trace::kFrameSlash, '/');
  trace->add_frame(message, part, parts, packed);
  return true;
}

bool SavedLogs::scan(ByteStream& in, const std::string& path, int64_t modified_ns) {
  LineSource lines(in);
  bool found = false;
  int64_t searched = 0;
  for (std::string_view line; (found || searched < limits::kLogSearchBytes) && lines.next(line);) {
    searched += lines.line_was_too_long() ? limits::kLogSearchBytes / 8 : std::ssize(line) + 1;
    // A launcher may have put anything before a frame, and joined several in one line.
    for (size_t at = line.find(trace::kFrameMarker); at != std::string_view::npos;
         at = line.find(trace::kFrameMarker)) {
      line.remove_prefix(at + trace::kFrameMarker.size());
      found = add_frame(line, path, modified_ns) || found;
    }
  }
  return found;
}

bool SavedLogs::scan(const std::string& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return false;
  try {
    InputFile input(path);
    // A log that was rotated in place begins with zeros.
    const std::string_view head = input.head();
    if (head.find('\0', head.find_first_not_of('\0')) != std::string_view::npos &&
        head.find(trace::kFrameMarker) == std::string_view::npos)
      return false;
    return scan(input, path, status.st_mtim.tv_sec * trace::kSecondNs + status.st_mtim.tv_nsec);
  } catch (const InputError&) {
    return false;
  }
}

void SavedLogs::add_traces(FoundTraces& found) const {
  if (traces_.empty()) return;
  const auto identity = [](const ProcessInfo& process) {
    return std::tuple(process.host, process.pid, process.base_ns, process.rank);
  };
  std::set<decltype(identity({}))> on_disk;
  for (const TraceFile& file : found.traces) on_disk.insert(identity(file.header));
  for (const auto& [name, trace] : traces_) {
    const std::optional<ProcessInfo> header = trace->header();
    if (!header) {
      found.skipped.push_back({trace->path, "a process's summaries in it are all cut off or damaged"});
    } else if (!on_disk.contains(identity(*header))) {
      found.traces.push_back({trace->path, trace->bytes(), trace->modified_ns, *header, trace});
    }
  }
}

}  // namespace fastmon
