#include "analyzer/read/imported/submissions.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace fastmon {
namespace {

// Older traces round to microseconds, so a child may seem to outlast its parent by one.
constexpr int64_t kRoundingNs = 1000;

template <typename Record, typename Key>
void sort_by(std::vector<Record>& records, Key key) {
  const auto before = [&](const Record& a, const Record& b) { return key(a) < key(b); };
  if (!std::ranges::is_sorted(records, before)) std::ranges::sort(records, before);
}

// A launch during stream capture runs nothing, so its lack of a GPU record is no loss.
void mark_captured(std::vector<ApiCall>& calls) {
  if (std::ranges::find(calls, CallKind::kBeginCapture, &ApiCall::kind) == calls.end()) return;
  sort_by(calls, [](const ApiCall& call) { return call.start_ns; });
  bool capturing = false;
  for (ApiCall& call : calls) {
    if (call.kind == CallKind::kBeginCapture) capturing = true;
    if (call.kind == CallKind::kEndCapture) capturing = false;
    if (capturing && call.kind == CallKind::kKernel) call.kind = CallKind::kOther;
  }
}

// Walks both lists by correlation id. Ids wrap, and repeat in joined traces, so a record goes to the latest
// call before it.
std::vector<Submission> pair_with_calls(std::vector<ApiCall> calls, std::vector<GpuRecord>& gpu,
                                        int64_t first_span_ns) {
  mark_captured(calls);
  const auto by_correlation = [](const auto& record) {
    return std::pair(record.correlation, record.start_ns);
  };
  sort_by(calls, by_correlation);
  sort_by(gpu, by_correlation);
  // The driver call inside a runtime call shares its id.
  const auto inside = [](const ApiCall& outer, const ApiCall& inner) {
    return inner.correlation == outer.correlation && inner.start_ns <= outer.end_ns;
  };
  calls.erase(std::unique(calls.begin(), calls.end(), inside), calls.end());

  std::vector<Submission> submissions;
  submissions.reserve(gpu.size());
  uint32_t next = 0;
  const auto take_records = [&](uint32_t correlation, int64_t before_ns) {
    const uint32_t first = next;
    while (next < gpu.size() && gpu[next].correlation == correlation && gpu[next].start_ns < before_ns)
      ++next;
    return next - first;
  };
  const auto add_orphan = [&](int64_t latest_ns) {
    const uint32_t first = next;
    if (gpu[first].correlation == 0) ++next;
    if (gpu[first].correlation != 0) take_records(gpu[first].correlation, INT64_MAX);
    submissions.push_back({.time_ns = std::min(gpu[first].start_ns, latest_ns),
                           .first_record = first,
                           .records = next - first,
                           .call_seen = false,
                           .graph = next - first > 1});
  };

  for (size_t i = 0; i < calls.size(); ++i) {
    const ApiCall& call = calls[i];
    // Those older than every call were launched before the trace began.
    const int64_t latest_ns = i == 0 ? std::min(call.start_ns, first_span_ns) - 1 : call.start_ns;
    while (next < gpu.size() && gpu[next].correlation < std::max(call.correlation, 1U)) add_orphan(latest_ns);

    const bool repeats = i + 1 < calls.size() && calls[i + 1].correlation == call.correlation;
    const uint32_t first = next;
    const uint32_t records = take_records(call.correlation, repeats ? calls[i + 1].start_ns : INT64_MAX);
    if (records == 0 && call.kind != CallKind::kKernel && call.kind != CallKind::kGraph) continue;
    submissions.push_back({.time_ns = call.start_ns,
                           .first_record = first,
                           .records = records,
                           .thread = call.thread,
                           // Many traces of 2022 and 2023 merely repeat the correlation id there.
                           .external = call.external == call.correlation ? 0 : call.external,
                           .graph = call.kind == CallKind::kGraph});
  }
  while (next < gpu.size()) add_orphan(INT64_MAX);
  sort_by(submissions, [](const Submission& one) { return std::pair(one.time_ns, one.first_record); });
  return submissions;
}

// Follows the ops that are open on each thread while time advances.
class OpTracker {
 public:
  OpTracker(const Recording& recording, std::vector<bool>& superseded)
      : recording_(recording),
        spans_(recording.spans),
        superseded_(superseded),
        parents_(spans_.size(), kNoSpan) {
    for (uint32_t i = 0; i < spans_.size(); ++i) {
      if (spans_[i].external != 0 && is_work(recording.ops[spans_[i].op])) by_external_.push_back(i);
    }
    sort_by(by_external_, [&](uint32_t span) { return std::pair(spans_[span].external, span); });
  }

  void advance(int64_t time_ns) {
    for (; next_ < spans_.size() && spans_[next_].start_ns <= time_ns; ++next_) open(next_);
  }

  void attribute(Submission& submission) {
    advance(submission.time_ns);
    Thread& thread = threads_[submission.thread];
    while (!thread.work.empty() && spans_[thread.work.back()].end_ns < submission.time_ns)
      thread.work.pop_back();
    submission.work = named_by(submission);
    if (submission.work == kNoSpan && !thread.work.empty()) submission.work = thread.work.back();
    if (covers(thread.collective, submission.time_ns)) submission.collective = thread.collective;
  }

  void supersede_ancestors(uint32_t span) {
    while ((span = parents_[span]) != kNoSpan && !superseded_[span]) superseded_[span] = true;
  }

 private:
  struct Thread {
    std::vector<uint32_t> work;
    uint32_t collective = kNoSpan;
  };

  bool covers(uint32_t span, int64_t time_ns) const {
    return span != kNoSpan && time_ns <= spans_[span].end_ns;
  }

  void open(uint32_t index) {
    const OpSpan& span = spans_[index];
    const Op& op = recording_.ops[span.op];
    if (is_work(op)) {
      std::vector<uint32_t>& stack = threads_[span.thread].work;
      const auto encloses = [&](const OpSpan& outer) {
        return span.start_ns < outer.end_ns && span.end_ns <= outer.end_ns + kRoundingNs;
      };
      while (!stack.empty() && !encloses(spans_[stack.back()])) stack.pop_back();
      if (!stack.empty()) parents_[index] = stack.back();
      stack.push_back(index);
    } else if (const auto* collective = std::get_if<CollectiveOp>(&op)) {
      uint32_t& current = threads_[span.thread].collective;
      const bool recorded = covers(current, span.start_ns) &&
                            !std::get<CollectiveOp>(recording_.ops[spans_[current].op]).label_only;
      superseded_[index] = collective->label_only && recorded;
      if (!superseded_[index]) current = index;
    }
  }

  // The id holds even where the two clocks drift or the call's thread is misnamed.
  uint32_t named_by(const Submission& submission) const {
    const auto key = [&](uint32_t span) { return std::pair(spans_[span].external, span); };
    const auto after = std::ranges::lower_bound(by_external_, std::pair(submission.external, next_), {}, key);
    if (after != by_external_.begin() && spans_[after[-1]].external == submission.external) return after[-1];
    return after != by_external_.end() && spans_[*after].external == submission.external ? *after : kNoSpan;
  }

  const Recording& recording_;
  const std::vector<OpSpan>& spans_;
  std::vector<bool>& superseded_;
  std::vector<uint32_t> parents_, by_external_;
  std::unordered_map<uint32_t, Thread> threads_;
  uint32_t next_ = 0;
};

}  // namespace

Submissions join_submissions(Recording& recording) {
  std::vector<OpSpan>& spans = recording.spans;
  sort_by(spans, [](const OpSpan& span) { return std::tuple(span.start_ns, -span.end_ns, span.external); });
  Submissions joined{pair_with_calls(std::move(recording.calls), recording.gpu,
                                     spans.empty() ? INT64_MAX : spans[0].start_ns),
                     std::vector<bool>(spans.size())};

  OpTracker tracker(recording, joined.superseded);
  for (Submission& submission : joined.list) {
    if (!submission.call_seen || submission.graph) continue;
    tracker.attribute(submission);
    const bool is_kernel =
        submission.records == 0 || recording.gpu[submission.first_record].kind == LaunchKind::kKernel;
    if (!is_kernel) submission.work = kNoSpan;
  }
  tracker.advance(INT64_MAX);
  for (const Submission& submission : joined.list) {
    if (submission.work != kNoSpan) tracker.supersede_ancestors(submission.work);
  }
  return joined;
}

}  // namespace fastmon
