#include "shim/write/timing_sampler.h"

#include <gtest/gtest.h>

#include <vector>

namespace fastmon::shim {
namespace {

// The steps during which timing is switched, for a writer that is `lag` steps behind. A step is one record.
std::vector<int64_t> switches(int64_t every, int64_t lag, int64_t busy_until = 0) {
  std::vector<int64_t> steps;
  int64_t step = 0;
  TimingSampler sampler(every, [&](bool on) {
    if (step < busy_until) return false;
    EXPECT_EQ(on, steps.size() % 2 == 1);
    steps.push_back(step);
    return true;
  });
  for (step = lag; step < 280; ++step) {
    for (int round = 0; round < 2; ++round) sampler.advance(step - lag, step - lag, step);
  }
  return steps;
}

TEST(TimingSampler, TimesTheFirstStepsAndThenSixWholeOnesInEachPeriod) {
  EXPECT_EQ(switches(100, 0), (std::vector<int64_t>{20, 100, 107, 200, 207}));
  EXPECT_TRUE(switches(0, 0).empty());
}

TEST(TimingSampler, AWriterThatLagsNeverCutsAWindowShort) {
  EXPECT_EQ(switches(100, 30), (std::vector<int64_t>{50, 130, 167, 230, 267}));
}

TEST(TimingSampler, WaitsForAMomentToSwitch) {
  EXPECT_EQ(switches(100, 0, 150), (std::vector<int64_t>{150, 200, 207}));
}

}  // namespace
}  // namespace fastmon::shim
