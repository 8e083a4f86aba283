#include <gtest/gtest.h>

#include "tests/steps/recorder.h"

namespace fastmon::test {
namespace {

// 30 steps, with the host three ahead. A profiler covers steps 10 and 11, and then exports for a second.
// If the shim `resumes_late`, it misses step 12 too.
std::vector<Event> profiled_job(int64_t& step_ns, bool resumes_late = false) {
  Trainer job;
  std::vector<int64_t> ends;
  int64_t gap_start_ns = 0, gap_end_ns = 0, times_lost_until_ns = 0;
  const auto end_gap = [&](int64_t time_ns) {
    job.events.push_back({.time_ns = times_lost_until_ns = gap_end_ns = time_ns, .what = Gap{.ends = true}});
  };
  for (size_t step = 0; step < 30; ++step) {
    if (step >= 3) job.now_ns = std::max(job.now_ns, ends[step - 3]);
    if (step == 10) job.events.push_back({.time_ns = gap_start_ns = job.now_ns, .what = Gap{}});
    if (step == 12 && !resumes_late) end_gap(job.gpu_ns + 1000);
    if (step == 12) job.now_ns = job.gpu_ns + 1'000'000'000;
    if (step == 13 && resumes_late) {
      end_gap(job.now_ns++);
      times_lost_until_ns = job.gpu_ns + 1;
    }
    job.step();
    ends.push_back(job.gpu_ns);
  }
  step_ns = job.step_launches[0] * Recorder::kRunNs;
  for (Event& event : job.events) {
    if (auto* launch = std::get_if<Launch>(&event.what))
      launch->unsampled = event.time_ns > gap_start_ns && event.time_ns < gap_end_ns;
  }
  std::erase_if(job.events, [&](const Event& event) {
    const auto* time = event.as<GpuTime>();
    return time != nullptr && time->end_ns > gap_start_ns && time->end_ns < times_lost_until_ns;
  });
  return std::move(job.events);
}

RankResult infer(std::vector<Event> events) {
  Trainer job;
  job.events = std::move(events);
  return job.infer();
}

std::string marks_of(const RankResult& result) {
  std::string marks;
  for (const Step& step : result.steps) marks += step.profiled && step.partial && !step.gpu_timed ? 'P' : '.';
  return marks;
}

TEST(Gaps, EveryStepThatIsNotMarkedHasItsTrueTime) {
  int64_t step_ns = 0;
  const RankResult result = infer(profiled_job(step_ns));
  // Two steps were still queued when the profiler started, and the one after it holds the export.
  EXPECT_EQ(marks_of(result), ".......PPPPPP.................");
  EXPECT_TRUE(result.pauses.empty());
  for (const Step& step : result.steps) {
    EXPECT_EQ(step.flops.gemm, 3 * Trainer().forward_flops());
    if (step.profiled || step.warmup) continue;
    EXPECT_EQ(step.end_ns - step.start_ns, step_ns);
  }
}

// The host is no longer ahead after the export, so the guessed end of step 12 is three steps too late.
TEST(Gaps, StepsThatAGuessedEndOverlapsAreMarkedToo) {
  int64_t step_ns = 0;
  const RankResult result = infer(profiled_job(step_ns, true));
  EXPECT_TRUE(marks_of(result).ends_with(std::string(12, '.'))) << marks_of(result);
  for (const Step& step : result.steps) {
    if (step.profiled || step.warmup) continue;
    EXPECT_TRUE(step.gpu_timed);
    EXPECT_EQ(step.end_ns - step.start_ns, step_ns);
  }
}

TEST(Gaps, OneWhoseEndWasDroppedEndsWithTheFirstTimedStep) {
  int64_t step_ns = 0;
  std::vector<Event> events = profiled_job(step_ns);
  std::erase_if(events, [](const Event& event) { return event.as<Gap>() && event.as<Gap>()->ends; });
  EXPECT_EQ(marks_of(infer(std::move(events))), ".......PPPPPP.................");
}

}  // namespace
}  // namespace fastmon::test
