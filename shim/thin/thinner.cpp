#include "shim/thin/thinner.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "analyzer/summary/packed_text.h"

namespace fastmon::shim {
namespace {

constexpr int64_t kRawSteps = 5, kMostRawBytes = 16 << 20;
constexpr int64_t kLeastBudgetBytes = 128 << 10;
constexpr size_t kRawBatchBytes = 256 << 10, kDetailBatchBytes = 1 << 20;

constexpr int64_t kSnapshotEveryNs = 550'000'000;
// Where a snapshot is costly, as with a huge step under way, they take at most this part of the time.
constexpr int64_t kSnapshotShare = 40;
// A snapshot that stays serves a copy that lacks the last line. It may add this much to each step.
constexpr int64_t kSnapshotBytesPerStep = 150;

// The kinds that fill a trace.
template <typename Kind>
constexpr bool kFrequent =
    std::is_same_v<Kind, Launch> || std::is_same_v<Kind, GpuTime> || std::is_same_v<Kind, TensorMemory> ||
    std::is_same_v<Kind, Gemm> || std::is_same_v<Kind, Convolution> || std::is_same_v<Kind, Attention> ||
    std::is_same_v<Kind, Collective> || std::is_same_v<Kind, DeviceMemory> ||
    std::is_same_v<Kind, Synchronize>;

bool is_definition(const Event& event) {
  return event.as<KernelName>() != nullptr || event.as<Device>() != nullptr ||
         event.as<Communicator>() != nullptr;
}

int64_t thread_cpu_ns() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * trace::kSecondNs + time.tv_nsec;
}

ThinningOptions with_least_budget(ThinningOptions options) {
  options.budget_bytes = std::max(options.budget_bytes, kLeastBudgetBytes);
  return options;
}

// Always equally long, so that it can be overwritten.
std::string header_ending(int64_t raw_bytes) {
  constexpr size_t kWidth = 32;
  std::string ending = ",\"" + std::string(trace::kRawBytesKey) + "\":" + std::to_string(raw_bytes);
  ending.resize(kWidth, ' ');
  return ending + "}\n";
}

std::string header_of(const ProcessInfo& process, const std::string& step_kernel) {
  TraceEncoder encoder;
  encoder.add_header(process, step_kernel);
  return std::string(encoder.text().substr(0, encoder.text().rfind('}'))) + header_ending(0);
}

}  // namespace

Thinner::Thinner(const ProcessInfo& process, ThinningOptions options, TraceStore& store)
    : options_(with_least_budget(std::move(options))),
      store_(store),
      header_(header_of(process, options_.step_kernel)),
      section_(header_, options_.budget_bytes),
      raw_limit_bytes_(options_.full ? options_.budget_bytes / 4 * 3
                                     : std::min(options_.budget_bytes / 4, kMostRawBytes)) {
  store_.append(header_, {});
}

void Thinner::add(const Event& event) {
  news_ = true;
  if (raw_) [[unlikely]]
    return add_raw(event);
  std::visit(
      [&]<typename Kind>(const Kind& what) {
        if constexpr (kFrequent<Kind>) {
          recent_.add(event, what);
        } else if constexpr (!std::is_same_v<Kind, Operands>) {
          add_rare(event);
        }
      },
      event.what);
  // The launches among the raw records get their times. Correlation ids wrap, but not within minutes.
  constexpr int64_t kLatestNs = 300 * trace::kSecondNs;
  const auto* time = event.as<GpuTime>();
  if (time != nullptr && static_cast<int32_t>(time->correlation - last_raw_launch_) <= 0 &&
      time->start_ns < raw_end_ns_ + kLatestNs)
    late_times_.add(event);
}

void Thinner::add_raw(const Event& event) {
  if (stopped_) return;
  raw_lines_.add(event);
  if (is_definition(event)) section_.define(event);
  if (event.as<GpuTime>() == nullptr) raw_end_ns_ = std::max(raw_end_ns_, event.time_ns);
  if (const auto* launch = event.as<Launch>()) last_raw_launch_ = launch->correlation;
  if (store_.size() + std::ssize(raw_lines_.text()) >= raw_limit_bytes_) raw_is_over_ = true;
  if (raw_lines_.text().size() >= kRawBatchBytes) write_raw();
}

void Thinner::add_rare(const Event& event) {
  if (is_definition(event)) section_.define(event);
  others_.add(event);
  if (others_.text().size() >= section_.batch_bytes()) write_others();
}

void Thinner::add(const trace::Dropped& dropped) {
  news_ = true;
  (raw_ ? raw_lines_ : others_).add(dropped_ = dropped);
}

void Thinner::add_line(std::string_view line) {
  const std::string text = std::string(line) + (line.ends_with('\n') ? "" : "\n");
  write_raw();
  if (raw_ && !stopped_) store_.append(text, {});
  // A reader of the summaries passes over the raw records.
  section_.write(text);
  section_.keep(text);
}

// Of the trace itself, so inference does not know of it.
void Thinner::add_notice(const Notice& notice) {
  TraceEncoder encoder;
  encoder.add(Event{.time_ns = raw_end_ns_, .what = notice});
  add_line(encoder.text());
  options_.warn(notice.message);
}

void Thinner::steps_found(int /*device*/, int64_t count) {
  raw_is_over_ = raw_is_over_ || (!options_.full && count >= kRawSteps);
}

void Thinner::add_step(int device, const FinishedStep& finished) {
  const size_t before = steps_.text().size();
  steps_.add_step(device, finished);
  section_.merger().add_step(device, finished);
  ++steps_told_;
  DetailRation& ration = rations_[device];
  const std::optional<std::string_view> why = ration.choose(finished, steps_.text().size() - before);
  if (why && !raw_ && finished.host.start_ns > raw_end_ns_ && recent_.reaches(finished.host.start_ns))
    keep_detail(device, finished, *why, ration);
  // Another device's steps may be further behind.
  if (rations_.size() == 1) recent_.forget_before(finished.host.end_ns);
  if (steps_.text().size() >= section_.batch_bytes()) write_steps(nullptr);
}

void Thinner::add_between(int device, const Step& stretch, bool pause) {
  steps_.add_between(device, stretch, pause);
  section_.merger().add_between(device, stretch, pause);
  if (steps_.text().size() >= section_.batch_bytes()) write_steps(nullptr);
}

void Thinner::start_over(int device, bool keep_steps) {
  steps_.start_over(device, keep_steps);
  section_.merger().start_over(device, keep_steps);
  if (!keep_steps) rations_[device] = {};
}

void Thinner::keep_detail(int device, const FinishedStep& finished, std::string_view why,
                          DetailRation& ration) {
  TraceEncoder events;
  std::string lines;
  const auto pack = [&] {
    lines += spell(trace::DetailLine{device, finished.number, std::string(why), pack_text(events.text())});
    events.clear();
  };
  recent_.replay(device, finished.host, [&](const Event& event) {
    events.add(event);
    if (events.text().size() >= kDetailBatchBytes) pack();
  });
  if (!events.text().empty()) pack();
  ration.pay(lines.size());
  write_others();
  // It must not push the last minute's steps out of a small budget.
  if (std::ssize(lines) <= options_.budget_bytes / 8) section_.write(lines);
}

void Thinner::write_raw() {
  if (!raw_lines_.text().empty() && !stopped_) store_.append(raw_lines_.text(), {});
  raw_lines_.clear();
}

void Thinner::write_others() {
  std::string lines(others_.text());
  if (!late_times_.text().empty())
    lines += spell(trace::DetailLine{.why = "first_steps", .lines = pack_text(late_times_.text())});
  if (!lines.empty()) section_.write(lines);
  others_.clear();
  late_times_.clear();
}

void Thinner::write_steps(const SnapshotText* snapshot) {
  std::string lines(steps_.text());
  steps_.clear();
  if (options_.send_to_log) {
    // The totals are large, and a reader scales them to the steps that it has.
    constexpr int64_t kMostStepsBetweenTotals = 200;
    const bool totals = snapshot != nullptr && steps_told_ >= next_logged_totals_;
    if (totals)
      next_logged_totals_ = steps_told_ + std::clamp<int64_t>(steps_told_, 1, kMostStepsBetweenTotals);
    options_.send_to_log(snapshot != nullptr ? lines + spell(snapshot->pack(totals)) : lines);
  }
  if (snapshot == nullptr || raw_) return section_.write_steps(lines, std::nullopt);
  trace::SnapshotLine packed = snapshot->pack(true);
  if (steps_told_ >= next_lasting_snapshot_) {
    lines += spell(packed);
    next_lasting_snapshot_ =
        steps_told_ + std::max(std::ssize(packed.lines) / kSnapshotBytesPerStep, steps_told_ / 8);
  }
  section_.write_steps(lines, std::move(packed));
}

// The header learns where the summaries begin only once they are there.
void Thinner::end_raw(bool all_raw) {
  const int64_t raw_bytes = store_.size() - std::ssize(header_);
  raw_ = false;
  raw_lines_ = {};
  section_.move_to(store_, {all_raw});
  const std::string ending = header_ending(raw_bytes);
  store_.overwrite(std::ssize(header_) - std::ssize(ending), ending);
}

void Thinner::summarize(Inference& inference) {
  news_ = false;
  write_raw();
  const bool ends_raw = wants_flush();
  if (raw_ && !ends_raw && !options_.send_to_log) return;
  const SnapshotText snapshot = take_snapshot(inference, dropped_);
  if (ends_raw) end_raw(false);
  write_steps(&snapshot);
  if (ends_raw && options_.full) {
    add_notice({"disk_budget",
                "the full detail has filled the disk budget, so later steps have only summaries; set "
                "FASTMON_DISK_BUDGET_MB to keep more"});
    warned_ = true;
  }
}

void Thinner::flush(Inference* inference, int64_t now_ns) {
  write_raw();
  write_others();
  if (inference == nullptr) return do_without_inference();
  if (wants_flush() || (news_ && now_ns >= next_snapshot_ns_)) {
    const int64_t start_ns = thread_cpu_ns();
    summarize(*inference);
    next_snapshot_ns_ = now_ns + std::max(kSnapshotEveryNs, kSnapshotShare * (thread_cpu_ns() - start_ns));
  }
  if (section_.met_budget() && !std::exchange(warned_, true)) {
    options_.warn(
        "the trace reached its disk budget, so its old steps are merged from now on; set "
        "FASTMON_DISK_BUDGET_MB "
        "to keep more");
  }
}

// Raw records need no inference, and may take the whole budget. Summaries end.
void Thinner::do_without_inference() {
  raw_limit_bytes_ = options_.budget_bytes;
  raw_is_over_ = false;
  if (stopped_ || (raw_ && store_.size() < raw_limit_bytes_)) return;
  add_notice({raw_ ? "disk_budget" : "shim_failed",
              "the steps could not be summarised, so the trace ends here and lacks later ones"});
  stopped_ = true;
}

void Thinner::finish(Inference* inference, int64_t time_ns) {
  TraceEncoder trailer;
  trailer.add_trailer(time_ns);
  write_raw();
  write_others();
  const bool summarized = !raw_ || (inference != nullptr && !options_.full);
  if (inference != nullptr && (summarized || options_.send_to_log)) {
    const SnapshotText snapshot = take_snapshot(*inference, dropped_);
    if (raw_ && summarized) end_raw(true);
    next_logged_totals_ = 0;
    next_lasting_snapshot_ = INT64_MAX;
    write_steps(&snapshot);
  }
  if (options_.send_to_log) options_.send_to_log(trailer.text());
  if (summarized) return section_.finish(trailer.text());
  store_.append(trailer.text(), {});
}

}  // namespace fastmon::shim
