#include "analyzer/read/fastmon/reader.h"

#include <algorithm>
#include <utility>

#include "analyzer/infer/format/vitals_format.h"
#include "analyzer/infer/inference.h"
#include "analyzer/read/fastmon/records.h"
#include "analyzer/read/fastmon/summaries.h"
#include "analyzer/read/input_error.h"

namespace fastmon {
namespace {

constexpr std::string_view kStepKernelRemedy =
    "Record the job with FASTMON_STEP_KERNEL set to that name, or with FASTMON_DETAIL=full";

void add_notices(TraceEnding ending, EventSink& sink) {
  if (ending.dropped != trace::Dropped{})
    ending.notices.insert(ending.notices.begin(), notice_of(ending.dropped));
  for (Notice& notice : ending.notices) sink.add({.time_ns = ending.latest_ns, .what = std::move(notice)});
}

class EventReader final : public RecordSink {
 public:
  explicit EventReader(EventSink& sink) : sink_(sink) {}

  bool begin(const TraceHeader& header) override {
    sink_.begin(header.process);
    return false;
  }

  void add(Event&& event) override { sink_.add(std::move(event)); }
  bool wants_detail(std::string_view /*why*/) const override { return true; }
  void end(TraceEnding ending) override { add_notices(std::move(ending), sink_); }

 private:
  EventSink& sink_;
};

// Each process is read either by inference or from its summaries.
class RankReader final : public RecordSink {
 public:
  RankReader(const std::string& step_kernel, bool may_skip, int64_t spare_steps)
      : step_kernel_(step_kernel), may_skip_(may_skip), spare_steps_(spare_steps) {}

  bool begin(const TraceHeader& header) override {
    processes.push_back({header.process});
    cuts_anew_ = !step_kernel_.empty() && step_kernel_ != header.step_kernel;
    thinned_ = false;
    summaries_.reset();
    inference_.emplace(Inference::Mode::kWholeRun, cuts_anew_ ? step_kernel_ : header.step_kernel);
    inference_->begin(header.process);
    return may_skip_ && !cuts_anew_;
  }

  void begin_summaries(bool all_raw) override {
    thinned_ = !all_raw;
    if (cuts_anew_ || summaries_) return;
    inference_.reset();
    summaries_.emplace(processes.back().process, spare_steps_);
  }

  void add(Event&& event) override {
    if (inference_) return inference_->add(std::move(event));
    if (const auto* notice = event.as<Notice>(); notice != nullptr && summaries_) summaries_->add(*notice);
  }

  bool wants_detail(std::string_view why) const override { return inference_ && why == "first_steps"; }

  bool add_record(std::string_view name, const ParsedLine& line) override {
    if (name == kVitalsRecord || name == kBeatRecord) keep_vitals(text_of(line));
    return !summaries_ || summaries_->add(name, line);
  }

  void end(TraceEnding ending) override {
    TracedProcess& traced = processes.back();
    traced.ended = ending.has_trailer;
    maybe_torn = maybe_torn || ending.maybe_torn;
    if (summaries_) {
      traced.ranks = summaries_->finish(ending);
      maybe_torn = maybe_torn || (summaries_->lost_snapshot() && !traced.ended);
    } else if (inference_) {
      traced.ranks = infer(*inference_, std::move(ending));
    }
  }

  std::vector<TracedProcess> processes;
  bool maybe_torn = false;

 private:
  void keep_vitals(std::string_view line) {
    constexpr size_t kMostLines = 256;
    std::vector<std::string>& lines = processes.back().vitals_lines;
    if (lines.size() == 2 * kMostLines) lines.erase(lines.begin(), lines.begin() + kMostLines);
    lines.emplace_back(line);
  }

  std::vector<RankResult> infer(Inference& inference, TraceEnding ending) const {
    if (thinned_) {
      ending.notices.push_back(
          {"first_steps_only",
           "--step-kernel needs every launch, which the trace has only for its first steps, so "
           "the report covers only those. " +
               std::string(kStepKernelRemedy)});
    }
    add_notices(std::move(ending), inference);
    std::vector<RankResult> ranks = inference.finish();
    const auto worked = [](const RankResult& rank) { return rank.whole.launches > 0 || !rank.steps.empty(); };
    if (thinned_ && std::ranges::none_of(ranks, worked)) {
      throw InputError("--step-kernel needs every launch, and it holds only summaries. " +
                       std::string(kStepKernelRemedy));
    }
    return ranks;
  }

  const std::string& step_kernel_;
  const bool may_skip_;
  int64_t spare_steps_;
  bool cuts_anew_ = false, thinned_ = false;
  std::optional<Inference> inference_;
  std::optional<ProcessSummaries> summaries_;
};

}  // namespace

std::optional<ProcessInfo> read_fastmon_header(std::string_view head) {
  head.remove_prefix(std::min(head.find_first_not_of(" \t\r\n"), head.size()));
  return parse_header_line(head.substr(0, head.find('\n')));
}

void read_fastmon_trace(ByteStream& in, const std::string& path, EventSink& sink) {
  EventReader reader(sink);
  read_records(in, path, reader);
}

std::vector<TracedProcess> read_fastmon_ranks(const OpenStream& open, const std::string& path,
                                              const std::string& step_kernel, int64_t allowance) {
  // A list that grows is held three times over for a moment.
  const int64_t spare_steps = allowance / static_cast<int64_t>(3 * (sizeof(Step) + sizeof(StepTensors)));
  for (bool may_skip = true, may_be_torn = true;;) {
    RankReader reader(step_kernel, may_skip, spare_steps);
    if (!read_records(*open(), path, reader)) {
      may_skip = false;
    } else if (!reader.maybe_torn || !std::exchange(may_be_torn, false)) {
      return std::move(reader.processes);
    }
  }
}

}  // namespace fastmon
