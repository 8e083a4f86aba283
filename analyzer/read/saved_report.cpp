#include "analyzer/read/saved_report.h"

#include "analyzer/read/torch/json_scanner.h"

namespace fastmon {
namespace {

// The scanner holds a whole value, so those that grow with a run are taken apart for `levels` levels.
bool skip_json_value(JsonScanner& scanner, int levels) {
  if (levels > 0 && scanner.take('[')) {
    while (!scanner.take(']')) {
      scanner.take(',');
      if (!skip_json_value(scanner, levels - 1)) return false;
    }
    return true;
  }
  if (levels > 0 && scanner.take('{')) {
    while (!scanner.take('}')) {
      if (!scanner.key() || !skip_json_value(scanner, levels - 1)) return false;
    }
    return true;
  }
  return scanner.value().has_value();
}

}  // namespace

std::optional<std::string> read_saved_report(const TraceFile& file) try {
  constexpr int kLevelsToSteps = 3;
  constexpr int64_t kParsedBytesPerByte = 32;
  const std::unique_ptr<InputFile> input = open_stored(file);
  JsonScanner scanner(*input);
  if (!scanner.take('{')) return std::nullopt;
  std::string text;
  while (!scanner.take('}')) {
    const std::optional<std::string> key = scanner.key();
    if (key == "ranks" && skip_json_value(scanner, kLevelsToSteps)) continue;
    const std::optional<std::string_view> value = key ? scanner.value() : std::nullopt;
    if (!value) return std::nullopt;
    text.append(text.empty() ? "\"" : ",\"").append(*key).append("\":").append(*value);
    if (std::ssize(text) > file.allowance / kParsedBytesPerByte) limits::refuse_expansion();
  }
  return "{" + text + "}";
} catch (const InputError& error) {
  throw InputError("Cannot read " + file.path + ": " + error.what());
}

}  // namespace fastmon
