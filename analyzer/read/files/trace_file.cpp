#include "analyzer/read/files/trace_file.h"

#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "analyzer/read/fastmon/latest_lines.h"
#include "analyzer/read/fastmon/reader.h"
#include "analyzer/read/fastmon/saved_logs.h"
#include "analyzer/read/files/input_file.h"
#include "analyzer/read/input_error.h"
#include "analyzer/read/limits.h"
#include "analyzer/read/torch/reader.h"

namespace fastmon {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset;
  std::string_view magic, explanation;
};

constexpr std::string_view kArchive = "it is an archive. Unpack it first";
constexpr std::string_view kOtherCompression = "it is compressed with neither gzip nor zstd. Unpack it first";
constexpr std::string_view kWideText = "it is UTF-16 or UTF-32 text. Convert it to UTF-8, as with iconv";

constexpr auto kNearMisses = std::to_array<Signature>({
    {0, "PK\x03\x04", kArchive},
    {257, "ustar", kArchive},
    {0,
     "\xfd"
     "7zXZ",
     kOtherCompression},
    {0, "BZh", kOtherCompression},
    {0, "\x04\x22\x4d\x18", kOtherCompression},
    {0, "\xff\xfe", kWideText},
    {0, "\xfe\xff", kWideText},
    {0, "{\0"sv, kWideText},
    {0, "\0{"sv, kWideText},
    {0, "version https://git-lfs", "it is a Git LFS pointer. Fetch the file with: git lfs pull"},
});

std::string shell_quoted(const std::string& path) {
  if (path.find_first_of(" \t'\"$`\\&;|<>()*?[]{}#!~") == path.npos) return path;
  std::string quoted = "'";
  for (const char c : path) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::string explain_foreign(const InputFile& input, const std::string& path) {
  const std::string_view head = input.head();
  if (head.starts_with("NVIDIA Tegra Profiler Report") || path.ends_with(".nsys-rep") ||
      path.ends_with(".qdrep")) {
    return "it is an Nsight Systems report. Export it, and name the .sqlite file: nsys export --type "
           "sqlite " +
           shell_quoted(path);
  }
  for (const auto& [offset, magic, explanation] : kNearMisses) {
    if (head.size() > offset && head.substr(offset).starts_with(magic)) return std::string(explanation);
  }
  if (!input.damage().empty()) return input.damage();
  if (head.empty()) return "it is empty";
  return "it is not a trace from fastmon, torch.profiler or Nsight Systems";
}

}  // namespace

TraceFile identify_trace(const std::string& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0)
    throw InputError(std::string("it cannot be opened: ") + std::strerror(errno));
  // Opening a pipe could wait for ever, and a trace is opened twice.
  if (!S_ISREG(status.st_mode)) throw InputError("it is not a regular file. Save the trace to one first");
  if (status.st_size > limits::kFileBytes) limits::refuse_file_size();
  TraceFile file{path, status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};

  InputFile input(path);
  if (input.head().starts_with("SQLite format 3")) {
    file.header.source = Source::kNsight;
  } else if (auto header = read_fastmon_header(input.head())) {
    file.header = std::move(*header);
  } else if (is_torch_trace(input)) {
    file.header.source = Source::kTorchProfiler;
  } else {
    throw InputError(explain_foreign(input, path));
  }
  return file;
}

std::unique_ptr<ByteStream> open_shim_trace(const TraceFile& file, std::atomic<int64_t>* bytes_read) {
  if (file.logged) return file.logged->open();
  if (auto latest = file.latest_steps_only ? open_latest_lines(file) : nullptr) return latest;
  return std::make_unique<InputFile>(file.path, bytes_read);
}

}  // namespace fastmon
