#include <gtest/gtest.h>

#include "tests/report/made_up_job.h"

namespace fastmon {
namespace {

// Rank 0 profiles the steps from `first` to `last`, which take it 400 ms longer.
Report profiled_on_one_rank(int first, int last) {
  MadeUpJob job{.ranks = 4, .steps = 20};
  job.idle_ns = [=](int rank, int step) {
    return rank == 0 && step >= first && step <= last ? 401 * kMs : kMs;
  };
  LoadedRun run = job.run();
  RankResult& profiler = run.ranks[0];
  profiler.notices.push_back({"gave_way", "gave way"});
  for (Step& step : std::span(profiler.steps).subspan(first, last - first + 1)) {
    step.profiled = step.partial = true;
    step.gpu_timed = step.warmup = false;
  }
  for (KernelTotal& total : profiler.kernels) {
    const int64_t timed = std::max(18 - (last - first + 1), 0);
    total = {total.kernel, total.calls / 18 * timed, total.time_ns / 18 * timed};
  }
  return merge_run(std::move(run), {});
}

TEST(ProfiledSteps, RanksThatWaitForAProfilerKeepTheirUsualFigures) {
  const Report report = profiled_on_one_rank(10, 12);
  EXPECT_TRUE(report.performance.step_time_s.exact());
  EXPECT_NEAR(report.performance.step_time_s.value.value_or(0), 0.1, 1e-9);
  EXPECT_NEAR(report.kernels.at(0).time_s, 0.072, 1e-9);
  EXPECT_TRUE(!report.stragglers || report.stragglers->empty());
  EXPECT_TRUE(report.diagnoses.empty());
}

TEST(ProfiledSteps, ARunThatIsProfiledThroughoutGetsEstimates) {
  const Report report = profiled_on_one_rank(0, 19);
  EXPECT_EQ(report.performance.step_time_s.certainty, Certainty::kEstimate);
  EXPECT_NEAR(report.performance.step_time_s.value.value_or(0), 0.5, 1e-9);
}

}  // namespace
}  // namespace fastmon
