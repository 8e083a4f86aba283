#include <gtest/gtest.h>

#include "tests/report/made_up_job.h"

namespace fastmon {
namespace {

RankModel model_training(int64_t trainable) {
  RankModel model{
      .local = {1000}, .local_trainable = {trainable}, .stage = {1000}, .stage_trainable = {trainable}};
  model.sees_layout = model.reduces_gradients = true;
  return model;
}

// Two ranks train a head in steps of 50 ms, and from step `unfrozen_at` on the whole model in steps of 100.
LoadedRun unfreezing_run(int unfrozen_at, int64_t host_lead_ns = 0) {
  MadeUpJob job{.ranks = 2, .steps = 20};
  job.compute_ns = [=](int, int step) { return (step < unfrozen_at ? 46 : 96) * kMs; };
  LoadedRun run = job.run();
  for (RankResult& rank : run.ranks) {
    for (Step& step : rank.steps) step.gpu_start_ns = step.start_ns + kMs;
    rank.tensors.model = model_training(1000);
    rank.tensors.earlier = {
        {rank.steps[static_cast<size_t>(unfrozen_at)].start_ns - host_lead_ns, model_training(10)}};
  }
  return run;
}

TEST(Segments, GiveTheHeadlineToTheOneWithMostSteps) {
  for (const int unfrozen_at : {6, 14}) {
    const Report report = merge_run(unfreezing_run(unfrozen_at), {});
    ASSERT_EQ(report.segments.size(), 2U);
    EXPECT_EQ(report.segments[0].steps, unfrozen_at);
    EXPECT_EQ(report.segments[1].first_step, unfrozen_at);
    EXPECT_EQ(report.segments[0].size.trainable.value, 10);
    EXPECT_EQ(report.segments[1].size.trainable.value, 1000);
    EXPECT_NEAR(value_of(report.segments[0].step_time_s), 0.05, 1e-9);
    EXPECT_NEAR(value_of(report.segments[1].mfu), 0.5, 1e-9);
    EXPECT_EQ(report.model.size.trainable.value, unfrozen_at < 10 ? 1000 : 10);
    EXPECT_NEAR(value_of(report.performance.step_time_s), unfrozen_at < 10 ? 0.1 : 0.05, 1e-9);
    EXPECT_NEAR(report.kernels[0].calls, 100, 1e-9);  // Still for one step.
  }
}

TEST(Segments, BeginWithTheRightStepThoughTheHostRunsAhead) {
  LoadedRun run = unfreezing_run(6, 160 * kMs);
  for (RankResult& rank : run.ranks) {
    rank.tensors.steps.resize(rank.steps.size());
    rank.tensors.steps[6].changed_ns = rank.tensors.earlier[0].end_ns;
  }
  EXPECT_EQ(merge_run(std::move(run), {}).segments.at(1).first_step, 6);
}

TEST(Segments, LeaveOutOneThatEndsWithTheFirstStep) {
  const Report report = merge_run(unfreezing_run(1), {});
  ASSERT_EQ(report.segments.size(), 1U);
  EXPECT_EQ(report.segments[0].steps, 20);
  EXPECT_EQ(report.segments[0].size.trainable.value, 1000);
}

}  // namespace
}  // namespace fastmon
