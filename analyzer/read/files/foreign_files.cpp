#include "analyzer/read/files/foreign_files.h"

#include <algorithm>
#include <array>

#include "analyzer/read/files/archive.h"

namespace fastmon {
namespace {

using namespace std::string_view_literals;

// A file of this kind starts with `magic`, and has each of `words` near its start.
struct ForeignKind {
  std::string_view magic;
  std::array<std::string_view, 2> words;
  std::string_view explanation;
};

constexpr std::string_view kPickle = "\x80", kProtobuf = "\n";
constexpr std::string_view kWideText = "it is UTF-16 or UTF-32 text. Convert it to UTF-8, as with iconv";
constexpr std::string_view kOtherArchive = "it is an archive, but neither tar nor zip. Unpack it first";
constexpr std::string_view kMemorySnapshot =
    "it is a PyTorch memory snapshot, which holds no kernels or steps. Open it at pytorch.org/memory_viz";
constexpr std::string_view kFlightRecorder =
    "it is a dump of PyTorch's flight recorder, which holds only collectives. Read it with torchfrtrace";
constexpr std::string_view kXPlane =
    "it is an XPlane profile from JAX or TensorFlow. Open it with XProf, or run the job under fastmon";
constexpr std::string_view kCheckpoint = "it is a PyTorch checkpoint or saved tensor, not a trace";

// The first that fits is taken.
constexpr auto kForeignKinds = std::to_array<ForeignKind>({
    {kPickle, {"segments", "total_size"}, kMemorySnapshot},
    {kPickle, {"device_traces"}, kMemorySnapshot},
    {"{", {"\"segments\"", "\"total_size\""}, kMemorySnapshot},
    {kPickle, {"pg_config"}, kFlightRecorder},
    {kPickle, {"entries", "profiling_name"}, kFlightRecorder},
    {"{", {"\"pg_config\""}, kFlightRecorder},
    {"{", {"\"entries\"", "\"profiling_name\""}, kFlightRecorder},
    {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", {}, kCheckpoint},
    {kPickle, {}, "it is a Python pickle, not a trace"},
    {kProtobuf, {"\x12", "/device:"}, kXPlane},
    {kProtobuf, {"\x12", "/host:"}, kXPlane},
    {kProtobuf, {"\x12\x10Task Environment"}, kXPlane},
    {"", {"brain.Event:", "\0"sv}, "it is a TensorBoard event file, not a trace"},
    {"", {"\0\0{"sv, "\"data_offsets\""}, "it is a safetensors checkpoint, not a trace"},
    {"NVR\0"sv, {}, "it is an Nsight Compute report, which profiles single kernels. Open it with ncu-ui"},
    {"{",
     {"\"schema\"", "\"nodes\""},
     "it is a PyTorch execution trace, which has no times. Name the file that export_chrome_trace() wrote"},
    {"{",
     {"\"schema\"", "\"world_size\""},
     "it is a saved report. Only `fastmon diff` reads one, and not if it is cut off or damaged"},
    {"<!", {"html"}, "it is a web page, not a trace"},
    {"7z\xbc\xaf", {}, kOtherArchive},
    {"Rar!", {}, kOtherArchive},
    {"\x04\x22\x4d\x18", {}, "it is compressed with neither gzip nor zstd. Unpack it first"},
    {"\xff\xfe", {}, kWideText},
    {"\xfe\xff", {}, kWideText},
    {"{\0"sv, {}, kWideText},
    {"\0{"sv, {}, kWideText},
    {"version https://git-lfs", {}, "it is a Git LFS pointer. Fetch the file with: git lfs pull"},
    {R"({"e":"beat")", {}, "it is the tail file of a trace. Name the trace beside it"},
    {R"({"e":"header")",
     {"\r{"},
     "its lines end in a carriage return alone. Convert it, as with: tr '\\r' '\\n'"},
    {R"({"e":"header")", {}, "it is a fastmon trace whose first line is cut off or damaged"},
    {R"({"e":")", {}, "it is a fastmon trace that has lost its first line. Copy the whole file"},
    {"",
     {"\"format\"", "\"fastmon-trace\""},
     "it holds a fastmon trace that is not one JSON object a line, from its first line on. Use the file as "
     "the "
     "shim wrote it"},
});

std::string shell_quoted(const std::string& path) {
  if (path.find_first_of(" \t'\"$`\\&;|<>()*?[]{}#!~") == path.npos) return path;
  std::string quoted = "'";
  for (const char c : path) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

}  // namespace

bool is_torch_checkpoint(std::string_view head) {
  constexpr size_t kFirstNameBytes = 512;
  return head.starts_with("PK\3\4") && head.substr(0, kFirstNameBytes).find("/data.pkl") != head.npos;
}

std::string explain_foreign(const InputFile& input, const std::string& path) {
  const std::string_view head = input.head();
  if (head.starts_with("NVIDIA Tegra Profiler Report") || path.ends_with(".nsys-rep") ||
      path.ends_with(".qdrep")) {
    return "it is an Nsight Systems report. Export it, and name the .sqlite file: nsys export --type "
           "sqlite " +
           shell_quoted(path);
  }
  if (is_torch_checkpoint(head)) return std::string(kCheckpoint);
  if (may_be_archive(head)) return "it is an archive. Name it to have it opened";
  const auto is_there = [&](std::string_view word) { return head.find(word) != head.npos; };
  for (const auto& [magic, words, explanation] : kForeignKinds) {
    if (head.starts_with(magic) && std::ranges::all_of(words, is_there)) return std::string(explanation);
  }
  if (path.ends_with(".xplane.pb")) return std::string(kXPlane);
  if (path.ends_with(".pftrace") || path.ends_with(".perfetto-trace"))
    return "it is a Perfetto trace. Open it at ui.perfetto.dev";
  if (!input.damage().empty()) return input.damage();
  if (head.empty()) return "it is empty";
  return "it is not a trace from fastmon, torch.profiler or Nsight Systems";
}

}  // namespace fastmon
