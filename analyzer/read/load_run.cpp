#include "analyzer/read/load_run.h"

#include <dlfcn.h>
#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <thread>

#include "analyzer/infer/inference.h"
#include "analyzer/read/choose_run.h"
#include "analyzer/read/fastmon/reader.h"
#include "analyzer/read/files/find_traces.h"
#include "analyzer/read/files/input_file.h"
#include "analyzer/read/nsight/reader.h"
#include "analyzer/read/progress.h"
#include "analyzer/read/torch/reader.h"

namespace fastmon {
namespace {

struct FileOutcome {
  std::vector<RankResult> ranks;
  std::string error;
};

FileOutcome read_file(const TraceFile& file, const std::string& step_kernel,
                      std::atomic<int64_t>* bytes_read) {
  try {
    Inference inference(Inference::Mode::kWholeRun, step_kernel);
    InputFile input(file.path, bytes_read);
    switch (file.header.source) {
      case Source::kShim:
        read_fastmon_trace(input, file.path, inference);
        break;
      case Source::kTorchProfiler:
        read_torch_trace(input, file.path, inference);
        break;
      case Source::kNsight:
        read_nsight_export(input, file.path, inference);
        break;
    }
    return {inference.finish(), "it holds no GPU work"};
  } catch (const std::bad_alloc&) {
    return {{}, "there is not enough memory to read it"};
  } catch (const std::exception& error) {
    return {{}, error.what()};
  }
}

// A scheduler grants fewer cores than the machine has, and each reader holds a file's records.
size_t count_readers(size_t files) {
  constexpr size_t kMostReaders = 16;
  cpu_set_t cores;
  const int granted = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  return std::min({files, kMostReaders, static_cast<size_t>(granted)});
}

std::vector<FileOutcome> read_files(const std::vector<TraceFile>& files, const std::string& step_kernel) {
  int64_t total_bytes = 0;
  for (const TraceFile& file : files) total_bytes += file.bytes;
  Progress progress(total_bytes);

  std::vector<FileOutcome> outcomes(files.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < files.size(); i = next++)
      outcomes[i] = read_file(files[i], step_kernel, progress.bytes_read());
  };
  std::vector<std::jthread> helpers(count_readers(files.size()) - 1);
  for (std::jthread& helper : helpers) helper = std::jthread(work);
  work();
  helpers.clear();
  return outcomes;
}

// One sentence for each reason, as a folder may hold thousands of foreign files.
std::vector<std::string> describe_skipped(const std::vector<SkippedFile>& skipped) {
  constexpr size_t kMostSentences = 8;
  std::map<std::string_view, std::vector<std::string_view>> by_reason;
  for (const SkippedFile& file : skipped) by_reason[file.reason].push_back(file.path);
  std::vector<std::string> sentences;
  for (const auto& [reason, paths] : by_reason) {
    if (sentences.size() == kMostSentences) break;
    std::string sentence(paths[0]);
    if (paths.size() > 1) sentence += " (and " + std::to_string(paths.size() - 1) + " more like it)";
    sentences.push_back(sentence.append(": ").append(reason));
  }
  return sentences;
}

bool has_driver() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver) dlclose(driver);
  return driver != nullptr;
}

InputError no_traces(const std::string& place) {
  const std::string cause =
      has_driver()
          ? "A process writes one from its first use of CUDA."
          : "This machine has no NVIDIA driver (libcuda.so.1), so a job run here cannot use CUDA and "
            "leaves no trace.";
  return InputError("No traces in " + place + ". " + cause +
                    " Record one with `fastmon run -- COMMAND`, or name a trace's file or folder.");
}

InputError nothing_readable(const std::vector<SkippedFile>& skipped) {
  const std::vector<std::string> sentences = describe_skipped(skipped);
  if (sentences.size() == 1) return InputError("Cannot read " + sentences[0]);
  std::string message = "No trace could be read.";
  for (const std::string& sentence : sentences) message += "\n  " + sentence;
  return InputError(message);
}

std::string default_folder() {
  const char* folder = std::getenv("FASTMON_DIR");
  return folder && *folder ? folder : "fastmon-traces";
}

}  // namespace

LoadedRun load_run(const std::vector<std::string>& paths, const std::string& step_kernel) {
  const std::vector<std::string> places = paths.empty() ? std::vector{default_folder()} : paths;
  std::error_code error;
  if (paths.empty() && !std::filesystem::exists(places[0], error)) throw no_traces(places[0]);

  auto [files, skipped] = find_traces(places);
  if (files.empty()) throw skipped.empty() ? no_traces(places[0]) : nothing_readable(skipped);
  LoadedRun run;
  keep_newest_files(files, paths.empty(), run.notices);

  std::vector<FileOutcome> outcomes = read_files(files, step_kernel);
  std::vector<std::vector<RankResult>> read;
  for (size_t i = 0; i < files.size(); ++i) {
    if (outcomes[i].ranks.empty()) {
      skipped.push_back({files[i].path, std::move(outcomes[i].error)});
    } else {
      read.push_back(std::move(outcomes[i].ranks));
    }
  }
  if (read.empty()) throw nothing_readable(skipped);
  if (files[0].header.source != Source::kShim) keep_newest_recording(read, run.notices);

  for (auto& ranks : read) std::ranges::move(ranks, std::back_inserter(run.ranks));
  for (const std::string& sentence : describe_skipped(skipped)) {
    run.notices.push_back({"skipped_file", "Skipped " + sentence});
  }
  return run;
}

}  // namespace fastmon
