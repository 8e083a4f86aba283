#include <gtest/gtest.h>

#include <functional>

#include "tests/steps/recorder.h"

namespace fastmon::test {
namespace {

// As the shim records a job while timing is off for the launches that `off` picks by their number.
void sample(Recorder& job, const std::function<bool(int64_t)>& off) {
  int64_t number = 0;
  bool unsampled = false;
  std::vector<Event> kept;
  for (Event& event : job.events) {
    if (auto* launch = std::get_if<Launch>(&event.what)) launch->unsampled = unsampled = off(number++);
    if (!unsampled || event.as<GpuTime>() == nullptr) kept.push_back(std::move(event));
  }
  job.events = std::move(kept);
}

struct SampledRun {
  RankResult result;
  std::vector<int64_t> true_ends;
  int64_t step_ns = 0;
};

// 30 steps of a job whose host runs up to `ahead` steps ahead. Timing is off from `off` to `on`, and from
// `off_again`, counted in steps.
SampledRun run_sampled(double off, double on, size_t ahead = 3, double off_again = 30) {
  SampledRun run;
  Trainer job;
  for (size_t step = 0; step < 30; ++step) {
    if (step >= ahead) job.now_ns = run.true_ends[step - ahead];
    job.step();
    run.true_ends.push_back(job.gpu_ns);
  }
  run.step_ns = job.step_launches[0] * Recorder::kRunNs;
  sample(job, [&](int64_t launch) {
    const double at = static_cast<double>(launch) / static_cast<double>(job.step_launches[0]);
    return (at >= off && at < on) || at >= off_again;
  });
  run.result = job.infer();
  return run;
}

std::string kinds_of(const RankResult& result) {
  std::string kinds;
  for (const Step& step : result.steps)
    kinds += step.gpu_timed == step.unsampled ? '?' : step.gpu_timed ? 'T' : '-';
  return kinds;
}

TEST(SampledTiming, OnlyStepsTimedThroughoutCountAndAllKeepTheirPlace) {
  const SampledRun run = run_sampled(8.5, 20.5);
  ASSERT_EQ(kinds_of(run.result), "TTTTTTTT-------------TTTTTTTTT");
  for (size_t at = 1; at < run.result.steps.size(); ++at) {
    const Step& step = run.result.steps[at];
    EXPECT_EQ(step.end_ns, run.true_ends[at]) << at;
    EXPECT_EQ(step.flops.gemm, 3 * Trainer().forward_flops());
    EXPECT_EQ(step.timeline.compute_ns + step.timeline.copy_ns, step.gpu_timed ? run.step_ns : 0);
  }
}

TEST(SampledTiming, AHostThatDrawsAheadMakesNoStepSeemShortOrLong) {
  const SampledRun run = run_sampled(8.5, 20.5, 1000);
  for (size_t at = 1; at < run.result.steps.size(); ++at)
    EXPECT_NEAR(run.result.steps[at].end_ns, run.true_ends[at], 20) << at;
}

TEST(SampledTiming, AStepThatWasTimedInPartSetsNoPace) {
  const SampledRun run = run_sampled(8.5, 14.5, 1000, 20.5);
  EXPECT_NEAR(run.result.steps.at(29).end_ns, run.true_ends[29], 20);
}

TEST(SampledTiming, AStepWhoseStartWasNotSeenIsNoSample) {
  EXPECT_EQ(kinds_of(run_sampled(8, 20).result), "TTTTTTTT-------------TTTTTTTTT");
}

TEST(SampledTiming, TablesHoldTheCallsOfTimedStepsAlone) {
  const RankResult result = run_sampled(8.5, 20.5).result;
  constexpr int64_t kSettledAndTimed = 16, kMatmulsInAStep = 21;
  int64_t calls = 0;
  for (const ShapeTotal& shape : result.shapes) {
    EXPECT_EQ(shape.time_ns, shape.calls * Recorder::kRunNs);
    calls += shape.calls;
  }
  EXPECT_EQ(calls, kSettledAndTimed * kMatmulsInAStep);
  const auto adam = std::ranges::find(result.kernels, KernelClass::kOptimizer,
                                      [](const KernelTotal& total) { return total.kernel.kind; });
  ASSERT_NE(adam, result.kernels.end());
  EXPECT_EQ(adam->calls, kSettledAndTimed);
}

TEST(SampledTiming, LiveStepsWaitForNoTimesThatAreNotDue) {
  Trainer job;
  for (int step = 0; step < 60; ++step) job.step();
  sample(job, [&](int64_t launch) { return launch > 5 * job.step_launches[0]; });
  Inference live(Inference::Mode::kLive);
  live.begin({});
  job.feed(live);
  EXPECT_GE(live.poll().at(0).steps_finished, 57);
}

}  // namespace
}  // namespace fastmon::test
