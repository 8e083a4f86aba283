#include "estimate/command/settling.h"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "analyzer/infer/tensors/memory/leak.h"

namespace fastmon {
namespace {

constexpr int64_t kSameBytes = 16 << 10;  // A few scalars kept for logging.

// Cheap steps are watched for longer, since a loop may do more in every tenth.
constexpr double kLeastSeconds = 1;
constexpr size_t kPlentyOfSteps = 32;

constexpr double kSlowStepSeconds = 10;
constexpr size_t kQuietSteps = 24;

// What does not settle is given this long, and at least enough steps to show a leak.
constexpr double kMostSeconds = 60;
constexpr size_t kMostSteps = 256, kStepsToShowGrowth = 8;

// An evaluation before training, or many micro-batches, look like a job that never updates.
constexpr double kPatienceSeconds = 10, kLongPatienceSeconds = 120;
constexpr size_t kMostPassesBeforeUpdate = 512;

// The steps that are surely whole: the trace may end anywhere in the last.
struct Course {
  explicit Course(const RankResult& rank) {
    const size_t found = std::min(rank.steps.size(), rank.tensors.steps.size());
    steps = std::span(rank.steps).first(found - std::min<size_t>(found, 1));
    memory = std::span(rank.tensors.steps).first(steps.size());
  }

  // The first may hold a compilation.
  double seconds() const { return static_cast<double>(steps.back().end_ns - steps.front().end_ns) / 1e9; }

  bool same_work(size_t a, size_t b) const { return steps[a].flops.executed == steps[b].flops.executed; }

  bool repeats(size_t count) const {
    if (steps.size() <= count) return false;
    const size_t last = steps.size() - 1;
    for (size_t i = steps.size() - count; i < last; ++i) {
      if (std::abs(memory[i].peak_allocated_bytes - memory[last].peak_allocated_bytes) > kSameBytes ||
          std::abs(memory[i].least_allocated_bytes - memory[last].least_allocated_bytes) > kSameBytes ||
          memory[i].peak_reserved_bytes != memory[last].peak_reserved_bytes)
        return false;
    }
    return true;
  }

  // The first two may warm up, as a pipeline does by inferring its shapes.
  bool work_varies() const {
    for (size_t i = 3; i < steps.size(); ++i) {
      if (!same_work(i, 2)) return true;
    }
    return false;
  }

  // Batches may grow for a while before their peak passes the optimizer's, so more work counts too.
  size_t steps_since_new_peak() const {
    size_t highest = 1, busiest = 1;
    for (size_t i = 2; i < steps.size(); ++i) {
      if (memory[i].peak_allocated_bytes > memory[highest].peak_allocated_bytes + kSameBytes) highest = i;
      if (steps[i].flops.gemm > steps[busiest].flops.gemm) busiest = i;
    }
    return steps.size() - 1 - std::max(highest, busiest);
  }

  // As where sequences get longer. A few random batches may rise by chance.
  std::optional<Leak> rising_peak() const {
    if (steps.size() < kQuietSteps) return std::nullopt;
    std::vector<StepTensors> peaks(memory.begin(), memory.end());
    for (StepTensors& step : peaks) step.least_allocated_bytes = step.peak_allocated_bytes;
    return find_leak(std::span(peaks).last(peaks.size() / 2), 0);
  }

  std::span<const Step> steps;
  std::span<const StepTensors> memory;
};

std::optional<RunEnd> judge_steps(const Course& course, bool many) {
  const size_t count = course.steps.size();
  const double seconds = course.seconds();
  if (seconds < kLeastSeconds && count < kPlentyOfSteps) return std::nullopt;
  const bool slow = seconds > kSlowStepSeconds * static_cast<double>(count - 1);
  const bool varies = course.work_varies();
  const std::optional<Leak> leak = find_leak(course.memory, 0);
  if (!leak && !varies && course.repeats(slow ? 2 : 3)) return RunEnd{EndCause::kSettled};
  if (!leak && course.steps_since_new_peak() >= kQuietSteps)
    return RunEnd{varies ? EndCause::kVarying : EndCause::kSettled};
  if (!many && (seconds < kMostSeconds || count < kStepsToShowGrowth)) return std::nullopt;
  const std::optional<Leak> growth = leak ? leak : course.rising_peak();
  return growth ? RunEnd{.cause = EndCause::kGrowing, .growth_bytes = growth->bytes_per_step}
                : RunEnd{EndCause::kVarying};
}

// Their number sets no limit, since each may be one token of a long answer.
std::optional<RunEnd> judge_passes(const Course& course, const RunSigns& signs) {
  // Loading a model's layers repeats too, but multiplies nothing.
  const StepFlops& flops = course.steps.back().flops;
  const bool computes = flops.gemm + flops.conv + flops.attention + flops.shapeless_kernels > 0;
  const bool prepares = signs.made_optimizer || !computes;
  if (course.seconds() < (prepares ? kLongPatienceSeconds : kPatienceSeconds)) return std::nullopt;
  if (signs.made_optimizer) {
    if (course.steps.size() < kMostPassesBeforeUpdate) return std::nullopt;
    return RunEnd{EndCause::kCutShort, "the script made an optimizer, but had not updated its weights"};
  }
  std::optional<RunEnd> end = judge_steps(course, false);
  if (end && end->cause == EndCause::kSettled) end->cause = EndCause::kNoUpdates;
  return end;
}

}  // namespace

bool updates_weights(const RankResult& rank) {
  return !rank.steps.empty() && rank.step_method != "repetition of the work" &&
         std::ranges::count(rank.notices, "no_update_seen", &Notice::code) == 0;
}

RunEnd judge_abrupt_end(const RankResult& rank) {
  if (updates_weights(rank) && Course(rank).repeats(2)) return {EndCause::kSettled};
  return {EndCause::kCutShort, "its process was killed or ended abruptly"};
}

std::optional<RunEnd> judge_run(const RankResult& rank, const RunSigns& signs) {
  const Course course(rank);
  if (std::ssize(course.steps) < std::max<int64_t>(signs.least_steps, 2)) return std::nullopt;
  if (!updates_weights(rank)) return judge_passes(course, signs);
  // What recurs between passes may be logging, with the first update still to come.
  const bool surely = rank.step_method != "recurring work after backward passes";
  if (!surely && course.seconds() < kPatienceSeconds) return std::nullopt;
  return judge_steps(course, course.steps.size() >= kMostSteps);
}

}  // namespace fastmon
