#include "analyzer/read/fastmon/latest_lines.h"

#include <fstream>
#include <string>

#include "analyzer/infer/format/summary_format.h"

namespace fastmon {
namespace {

class TextStream final : public ByteStream {
 public:
  explicit TextStream(std::string text) : text_(std::move(text)) {}

  size_t read(char* buffer, size_t size) override { return rest_.read(buffer, size); }

 private:
  std::string text_;
  MemoryStream rest_{text_};
};

// As the shim writes it. A trace that was formatted anew is read whole.
template <typename Record>
std::string line_start() {
  return "\n{\"" + std::string(trace::kRecordKey) + "\":\"" + std::string(trace::kRecord<Record>.name) + '"';
}

template <typename Record>
bool has_lines(std::string_view text, int least) {
  const std::string start = line_start<Record>();
  for (size_t at = 0; least > 0 && (at = text.find(start, at)) != text.npos; ++at) --least;
  return least == 0;
}

// From the first line break after `from`. The file may have grown since its size was taken.
std::string lines_from(std::ifstream& in, int64_t from, int64_t expected_bytes) {
  constexpr int64_t kRoomToGrow = 4 << 20;
  std::string text, block(size_t{64} << 10, '\0');
  in.clear();
  in.seekg(from);
  while (in && std::ssize(text) < expected_bytes + kRoomToGrow)
    text.append(block.data(), static_cast<size_t>(in.read(block.data(), std::ssize(block)).gcount()));
  return text.erase(0, text.find('\n'));
}

}  // namespace

std::unique_ptr<ByteStream> open_latest_lines(const TraceFile& file) {
  constexpr int kLeastSteps = 32;
  constexpr int64_t kFirstTry = 64 << 10, kLastTry = 16 << 20;
  std::ifstream in(file.path, std::ios::binary);
  std::string header;
  if (in.peek() != '{' || !std::getline(in, header)) return nullptr;
  for (int64_t bytes = kFirstTry; bytes <= kLastTry && bytes < file.bytes; bytes *= 4) {
    const std::string text = lines_from(in, file.bytes - bytes, bytes);
    if (has_lines<ProcessInfo>(text, 1)) break;  // The file holds several processes.
    if (has_lines<trace::StepLine>(text, kLeastSteps) && has_lines<trace::SnapshotLine>(text, 1))
      return std::make_unique<TextStream>(
          header.append(line_start<trace::SummariesLine>()).append("}").append(text));
    if (has_lines<Launch>(text, 1)) break;  // No summary comes before the raw lines.
  }
  return nullptr;
}

}  // namespace fastmon
