#include "analyzer/infer/inference.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "analyzer/infer/rehearsal.h"
#include "analyzer/infer/steps/step_finder.h"
#include "analyzer/infer/tensors/tensor_inference.h"
#include "analyzer/infer/vitals/oom_breakdown.h"
#include "analyzer/infer/vitals/vitals_watch.h"
#include "analyzer/infer/work/ledger.h"
#include "fastmon/time_losses.h"

namespace fastmon {
namespace {

constexpr size_t kMostNotices = 64;

template <typename Item, typename Key>
void upsert(std::vector<Item>& items, const Item& item, Key Item::*key) {
  const auto found = std::ranges::find(items, item.*key, key);
  if (found == items.end()) {
    items.push_back(item);
  } else {
    *found = item;
  }
}

// One device of one process.
class Rank final : SegmentSink, StepLogListener {
 public:
  Rank(const ProcessInfo& process, int index, const KernelTable& kernels, bool live,
       const std::string& step_kernel)
      : kernels_(kernels),
        finder_(kernels, process.source, *this, step_kernel),
        tensors_(kernels),
        ledger_(kernels, process.source, live) {
    result_.process = process;
    result_.device_index = index;
  }

  void tell(StepObserver& observer) {
    observer_ = &observer;
    ledger_.log().tell(*this);
  }

  void add(Event&& event) {
    if (result_.process.source == Source::kShim) watch_.add(event, kernels_);
    if (const auto* time = event.as<GpuTime>()) return add_time(*time);
    if (const auto* refusal = event.as<OutOfMemory>()) explain(*refusal);
    if (const auto* gap = event.as<Gap>()) return ledger_.gaps().add(*gap, event.time_ns);
    if (const auto* device = event.as<Device>()) result_.device = *device;
    if (const auto* notice = event.as<Notice>()) add_notice(result_.notices, *notice);
    if (const auto* group = event.as<Communicator>())
      upsert(result_.communicators, *group, &Communicator::id);
    worked_ = worked_ || event.as<Launch>() || event.as<Gemm>() || event.as<Convolution>() ||
              event.as<Attention>() || event.as<Collective>();
    ++received_;
    finder_.add(std::move(event));
    watch_.take_count(steps_found_);
  }

  void lose_times(bool launches_too) {
    watch_.lose_times(launches_too);
    ledger_.lose_times();
    if (launches_too) finder_.lose_launches();
    watch_.take_count(steps_found_);
  }

  VitalsWatch& watch() { return watch_; }

  Vitals vitals(int64_t now_ns) const {
    Vitals vitals = watch_.vitals(kernels_, now_ns);
    vitals.device = result_.device_index;
    return vitals;
  }

  bool worked() const { return worked_; }
  bool wants_operands() const { return tensors_.wants_operands() || finder_.wants_operands(); }
  TensorResult tensors() const { return tensors_.result(result_.device.memory_bytes); }

  LiveRank poll() {
    LiveRank live{result_.device_index, result_.device, result_.communicators, steps_found_};
    live.new_steps = ledger_.log().take_steps();
    live.steps_finished = ledger_.log().steps_finished();
    live.new_tensors = tensors_.take_steps();
    return live;
  }

  void flush() {
    finder_.flush();
    release_times();
    ledger_.flush();
  }

  RankResult finish() {
    result_.vitals = vitals(VitalsWatch::kLongAfterNs);
    flush();
    ledger_.log().fill(result_);
    result_.step_method = finder_.method();
    for (const Notice& notice : finder_.notices()) add_notice(result_.notices, notice);
    result_.tensors = tensors_.result(result_.device.memory_bytes);
    // Repetitions that turned out to be an evaluation before training are no longer steps.
    std::vector<StepTensors>& tensors = result_.tensors.steps;
    if (tensors.size() > result_.steps.size())
      tensors.erase(tensors.begin(), tensors.end() - std::ssize(result_.steps));
    return std::move(result_);
  }

  RankSnapshot snapshot(StepObserver& rest) {
    const Rehearsal finder(finder_);
    const Rehearsal ledger(ledger_);
    const Rehearsal result(result_);
    const Rehearsal early(early_);
    const Rehearsal unlogged(unlogged_);
    const Rehearsal handed_over(handed_over_);
    const Rehearsal found(steps_found_);
    const Rehearsal observer(observer_);
    observer_ = &rest;
    RankSnapshot snapshot;
    tensors_.rehearse([&] {
      snapshot = {finish(), ledger_.log().steps_finished(), ledger_.log().steps_totalled(),
                  tensors_.trains()};
    });
    snapshot.result.steps = {};
    snapshot.result.tensors.steps = {};
    snapshot.result.tensors.memory.leak.reset();
    return snapshot;
  }

 private:
  // A step that waits for its GPU times.
  struct UnloggedStep {
    StepTensors tensors;
    TimeSpan host{INT64_MAX, 0};
    bool whole = false;
  };

  // A time whose launch the finder may still hold.
  struct EarlyTime {
    GpuTime time;
    uint64_t after_events;
  };

  void explain(const OutOfMemory& refusal) {
    OomBreakdown split(kernels_, steps_found_ > 0);
    tensors_.visit_allocations([&](const Allocation& held, auto category) { split.add(held, category); });
    const Backlog& backlog = finder_.backlog();
    for (uint64_t at = backlog.first_event(); at < backlog.end_event(); ++at) split.add(backlog.event(at));
    watch_.explain_oom(split.split(refusal.allocated_bytes));
  }

  void add_time(const GpuTime& time) {
    // Far more than the finder's events can launch, unless each replays a huge graph.
    constexpr size_t kMostEarlyTimes = 1 << 18;
    if (ledger_.add(time)) return;
    early_.push_back({time, received_});
    if (early_.size() < kMostEarlyTimes) return;
    finder_.make_room();
    if (early_.size() >= kMostEarlyTimes) early_.pop_front();
  }

  void take(const Segment& segment) override {
    if (segment.kind == SegmentKind::kStep && !segment.unfinished) ++steps_found_;
    handed_over_ += segment.events.size();
    tensors_.add(segment);
    if (observer_ != nullptr && segment.kind == SegmentKind::kStep) await_log(segment);
    ledger_.add(segment);
    release_times();
  }

  void await_log(const Segment& segment) {
    if (unlogged_.empty() || unlogged_.back().whole) unlogged_.emplace_back();
    UnloggedStep& step = unlogged_.back();
    if (!segment.events.empty())
      step.host = {std::min(step.host.start_ns, segment.events.front().time_ns),
                   segment.events.back().time_ns};
    if (segment.unfinished) return;
    step.tensors = tensors_.latest_step();
    step.whole = true;
    observer_->steps_found(result_.device_index, steps_found_, step.host.end_ns);
  }

  void add_step(int64_t number, const Step& step) override {
    observer_->add_step(result_.device_index,
                        {number, step, unlogged_.front().tensors, unlogged_.front().host});
    unlogged_.pop_front();
  }

  void add_between(const Step& stretch, bool pause) override {
    observer_->add_between(result_.device_index, stretch, pause);
  }

  void start_over(bool keep_steps) override { observer_->start_over(result_.device_index, keep_steps); }

  void release_times() {
    while (!early_.empty() &&
           (ledger_.add(early_.front().time) || early_.front().after_events <= handed_over_))
      early_.pop_front();
  }

  const KernelTable& kernels_;
  VitalsWatch watch_;
  StepFinder finder_;
  TensorInference tensors_;
  Ledger ledger_;
  RankResult result_;
  std::deque<EarlyTime> early_;
  StepObserver* observer_ = nullptr;
  std::deque<UnloggedStep> unlogged_;
  uint64_t received_ = 0, handed_over_ = 0;
  int64_t steps_found_ = 0;
  bool worked_ = false;
};

}  // namespace

void add_notice(std::vector<Notice>& notices, const Notice& notice) {
  const bool known = std::ranges::any_of(
      notices, [&](const Notice& old) { return old.code == notice.code && old.message == notice.message; });
  if (!known && notices.size() < kMostNotices) notices.push_back(notice);
}

struct Inference::State {
  Rank& rank_of(int device) {
    if (latest != nullptr && device == latest_device) return *latest;
    const auto [at, added] = ranks.try_emplace(device, process, device, kernels, live, step_kernel);
    if (added) {
      if (observer != nullptr) at->second.tell(*observer);
      for (const auto& [id, event] : communicators) at->second.add(Event(event));
      if (open_step) at->second.add(Event(*open_step));
      if (latest_gap) at->second.add(Event(*latest_gap));
    }
    latest_device = device;
    return *(latest = &at->second);
  }

  void add_to_process(const Event& event) {
    if (const auto* notice = event.as<Notice>()) {
      for (auto& [device, rank] : ranks) {
        if (is_loss_of_times(notice->code)) rank.lose_times(notice->code == kCuptiStopped);
      }
      return add_notice(notices, *notice);
    }
    if (const auto* group = event.as<Communicator>()) communicators[group->id] = event;
    const auto* annotation = event.as<Annotation>();
    if (annotation != nullptr && annotation->kind == AnnotationKind::kStep) open_step = event;
    if (event.as<Gap>()) latest_gap = event;
    // Memory and work that name no device are the host's.
    if (annotation || event.as<Gap>() || event.as<Communicator>() || event.as<Synchronize>() ||
        event.as<Gradient>()) {
      for (auto& [device, rank] : ranks) rank.add(Event(event));
    }
  }

  // A job that died while it loaded its model has memory to explain, and no work.
  bool has_result(const Rank& rank) const {
    return rank.worked() ||
           std::ranges::none_of(ranks, [](const auto& entry) { return entry.second.worked(); });
  }

  void end_process() {
    for (auto& [device, rank] : ranks) {
      if (!has_result(rank)) continue;
      results.push_back(rank.finish());
      for (const Notice& notice : notices) add_notice(results.back().notices, notice);
    }
    latest = nullptr;
    ranks.clear();
    kernels = {};
    communicators.clear();
    open_step.reset();
    latest_gap.reset();
    notices.clear();
  }

  bool live = false;
  StepObserver* observer = nullptr;
  std::string step_kernel;
  ProcessInfo process;
  KernelTable kernels;
  std::map<int, Rank> ranks;
  Rank* latest = nullptr;
  int latest_device = 0;

  // Of the whole process, kept for the devices that appear later.
  std::map<uint32_t, Event> communicators;
  std::optional<Event> open_step, latest_gap;
  std::vector<Notice> notices;

  std::vector<RankResult> results;
};

Inference::Inference(Mode mode, std::string step_kernel) : state_(std::make_unique<State>()) {
  state_->step_kernel = std::move(step_kernel);
  state_->live = mode == Mode::kLive;
}

Inference::~Inference() = default;

void Inference::begin(const ProcessInfo& process) {
  state_->end_process();
  state_->process = process;
}

void Inference::add(Event&& event) {
  if (event.as<Annotation>() != nullptr && state_->process.source == Source::kShim) return;
  if (const auto* kernel = event.as<KernelName>()) return state_->kernels.add(*kernel);
  if (event.device < 0) return state_->add_to_process(event);
  state_->rank_of(event.device).add(std::move(event));
}

void Inference::tell(StepObserver& observer) { state_->observer = &observer; }

bool Inference::wants_operands() const {
  bool any_work = false;
  for (const auto& [device, rank] : state_->ranks) {
    if (rank.worked() && rank.wants_operands()) return true;
    any_work = any_work || rank.worked();
  }
  return !any_work;
}

std::vector<LiveRank> Inference::poll() {
  std::vector<LiveRank> live;
  for (auto& [device, rank] : state_->ranks) {
    if (rank.worked()) live.push_back(rank.poll());
  }
  return live;
}

TensorResult Inference::tensors(int device_index) const {
  const auto found = state_->ranks.find(device_index);
  return found == state_->ranks.end() ? TensorResult{} : found->second.tensors();
}

std::vector<Vitals> Inference::vitals(int64_t now_ns) const {
  std::vector<Vitals> all;
  for (const auto& [device, rank] : state_->ranks) {
    if (state_->has_result(rank)) all.push_back(rank.vitals(now_ns));
  }
  return all;
}

// A thread that only watches events has no device of its own.
void Inference::add_error(int device_index, const CallError& error, uint32_t communicator, bool fatal) {
  const auto named = state_->ranks.find(device_index);
  const bool known = named != state_->ranks.end() && state_->has_result(named->second);
  for (auto& [device, rank] : state_->ranks) {
    if (!known || device == device_index) rank.watch().add_error(error, communicator, fatal);
  }
}

void Inference::flush() {
  for (auto& [device, rank] : state_->ranks) rank.flush();
}

std::vector<RankSnapshot> Inference::snapshot(StepObserver& rest) {
  std::vector<RankSnapshot> snapshots;
  for (auto& [device, rank] : state_->ranks) {
    if (!state_->has_result(rank)) continue;
    snapshots.push_back(rank.snapshot(rest));
    for (const Notice& notice : state_->notices) add_notice(snapshots.back().result.notices, notice);
  }
  return snapshots;
}

std::vector<RankResult> Inference::finish() {
  state_->end_process();
  return std::move(state_->results);
}

}  // namespace fastmon
