#include "shim/thin/step_merger.h"

#include <algorithm>
#include <utility>

namespace fastmon::shim {

void StepMerger::Run::add(const StepSum& sum) {
  const auto like = std::ranges::find_if(sums, [&](const StepSum& old) { return old.is_like(sum); });
  if (like == sums.end()) return sums.push_back(sum);
  like->add(sum);
}

void StepMerger::Run::add(const Run& later) {
  if (first_step < 0) first_step = later.first_step;
  if (start_ns < 0) start_ns = later.start_ns;
  pause_ns += later.pause_ns;
  for (const StepSum& sum : later.sums) add(sum);
}

int64_t StepMerger::Part::steps() const {
  int64_t steps = 0;
  for (const auto& [device, run] : runs) {
    for (const StepSum& sum : run.sums) steps += sum.steps();
  }
  return steps;
}

StepMerger::Run& StepMerger::open_run(int device, const Step& stretch) {
  Part& part = written_.back();
  part.end_ns = std::max(part.end_ns, stretch.end_ns);
  Run& run = part.runs[device];
  if (run.start_ns < 0) run.start_ns = stretch.start_ns;
  return run;
}

void StepMerger::add_step(int device, const FinishedStep& finished) {
  Run& run = open_run(device, finished.step);
  if (run.first_step < 0) run.first_step = finished.number;
  run.add(StepSum(finished.step, finished.tensors));
}

void StepMerger::add_between(int device, const Step& stretch, bool pause) {
  if (pause) open_run(device, stretch).pause_ns += stretch.end_ns - stretch.start_ns;
}

void StepMerger::start_over(int device, bool keep_steps) {
  for (std::deque<Part>* parts : {&merged_, &written_}) {
    for (Part& part : *parts) {
      if (!keep_steps) part.runs.erase(device);
      const auto run = part.runs.find(device);
      if (run == part.runs.end()) continue;
      for (StepSum& sum : run->second.sums) sum.mark_as_warmup();
    }
  }
}

void StepMerger::written_until(int64_t offset, int64_t budget_bytes) {
  constexpr int64_t kPartsInBudget = 64;
  if (offset - written_.back().offset >= budget_bytes / kPartsInBudget)
    written_.push_back({offset, written_.back().end_ns});
}

int64_t StepMerger::merge_old_parts(int64_t end, int64_t budget_bytes) {
  constexpr int64_t kMinuteNs = 60 * trace::kSecondNs;
  constexpr int64_t kBudgetBytesPerMergedPart = 16 << 10;
  while (written_.size() > 1) {
    const bool recent = written_.front().end_ns >= written_.back().end_ns - kMinuteNs;
    if (end - written_.front().offset <= (recent ? budget_bytes / 4 * 3 : budget_bytes / 2)) break;
    merged_.push_back(std::move(written_.front()));
    written_.pop_front();
  }
  coarsen(static_cast<size_t>(std::clamp<int64_t>(budget_bytes / kBudgetBytesPerMergedPart, 8, 256)));
  return written_.front().offset;
}

// Joins the smallest neighbours, so that all parts stay about equally long.
void StepMerger::coarsen(size_t most_parts) {
  while (merged_.size() > most_parts) {
    const auto steps_from = [&](size_t at) { return merged_[at].steps() + merged_[at + 1].steps(); };
    size_t least = 0;
    for (size_t at = 1; at + 1 < merged_.size(); ++at)
      least = steps_from(at) < steps_from(least) ? at : least;
    for (const auto& [device, run] : merged_[least + 1].runs) merged_[least].runs[device].add(run);
    merged_.erase(merged_.begin() + static_cast<std::ptrdiff_t>(least + 1));
  }
}

// The order within a part is lost: its steps come kind by kind, and then its pauses as one.
void StepMerger::spell(TraceEncoder& encoder) const {
  for (const Part& part : merged_) {
    for (const auto& [device, run] : part.runs) {
      int64_t number = run.first_step, time_ns = run.start_ns;
      for (const StepSum& sum : run.sums) {
        trace::MergedLine line = sum.line();
        line.device = device;
        line.number = std::exchange(number, number + sum.steps());
        line.start_ns = std::exchange(time_ns, time_ns + sum.duration_ns());
        encoder.add_record(line);
      }
      if (run.pause_ns > 0)
        encoder.add_record(trace::BetweenLine{device, time_ns, time_ns + run.pause_ns, true});
    }
  }
}

void StepMerger::shift(int64_t bytes) {
  for (Part& part : written_) part.offset += bytes;
}

}  // namespace fastmon::shim
