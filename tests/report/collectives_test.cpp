#include <gmock/gmock.h>

#include <random>

#include "tests/report/made_up_job.h"

namespace fastmon {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

// Hosts that are hours apart, and drift.
int64_t wild_clock(int rank, int step) {
  return kMs * 3'600'000 * (rank % 2 ? 1 : -1) * rank + int64_t{2000} * rank * step;
}

MadeUpJob::Time slower_on(int slow_rank, int64_t usual_ns, int64_t extra_ns) {
  return [=](int rank, int) { return usual_ns + (rank == slow_rank ? extra_ns : 0); };
}

// Repeatable for a rank and step, with a long tail as a busy host has.
MadeUpJob::Time noise(unsigned seed, int64_t mean_ns) {
  return [=](int rank, int step) {
    const uint32_t mixed = (seed * 1'000'003 + rank * 1009 + step) * 2'654'435'761U;
    std::minstd_rand random(mixed);
    random.discard(2);
    return static_cast<int64_t>(std::exponential_distribution<>(1)(random) * static_cast<double>(mean_ns));
  };
}

std::vector<std::pair<int, StragglerCause>> named_in(const Report& report) {
  if (!report.stragglers) return {{-1, {}}};
  std::vector<std::pair<int, StragglerCause>> named;
  for (const Straggler& straggler : *report.stragglers) named.emplace_back(straggler.rank, straggler.cause);
  return named;
}

TEST(Collectives, TellWaitingFromTransferWithoutTrustingClocks) {
  const Report report = merge_run(
      MadeUpJob{.ranks = 4, .compute_ns = slower_on(2, 96 * kMs, 8 * kMs), .clock_ns = wild_clock}.run());
  ASSERT_EQ(report.collectives.size(), 1);
  const CollectiveRow& row = report.collectives[0];
  EXPECT_NEAR(row.calls, 1, 1e-9);
  EXPECT_NEAR(row.transfer_s.value_or(0), 0.003, 1e-9);
  EXPECT_NEAR(row.wait_s.value_or(0), 0.008 * 3 / 4, 1e-9);
  EXPECT_NEAR(value_of(row.bus_bytes_per_s), 300e6 / 0.003 * 2 * (4 - 1) / 4, 1);
  EXPECT_TRUE(row.bus_bytes_per_s.exact());
  EXPECT_NEAR(report.ranks[2].peer_wait_s.value_or(-1), 0, 1e-9);
}

TEST(Collectives, PairASendWithItsReceiveAndBlameNeither) {
  LoadedRun run = MadeUpJob{.ranks = 2, .compute_ns = slower_on(0, 96 * kMs, 8 * kMs)}.run();
  for (int rank = 0; rank < 2; ++rank) {
    for (Step& step : run.ranks[rank].steps) {
      step.collectives[0].kind = rank == 0 ? CollectiveKind::kSend : CollectiveKind::kReceive;
      step.collectives[0].peer = 1 - rank;
    }
  }
  const Report report = merge_run(run);
  EXPECT_NEAR(report.ranks[1].peer_wait_s.value_or(0), 0.008, 1e-9);
  EXPECT_NEAR(value_of(report.collectives.at(0).bus_bytes_per_s), 300e6 / 0.003, 1);
  EXPECT_FALSE(report.stragglers);
}

TEST(Collectives, OfOneRankAloneGiveOnlyABound) {
  LoadedRun run = MadeUpJob{.ranks = 4}.run();
  run.ranks.resize(1);
  const Report report = merge_run(run);
  EXPECT_FALSE(report.collectives.at(0).wait_s);
  EXPECT_EQ(report.collectives.at(0).bus_bytes_per_s.certainty, Certainty::kLowerBound);
  EXPECT_FALSE(report.stragglers);
}

TEST(Collectives, AreLinedUpWhereProfilersStartedAtDifferentSteps) {
  const auto transfer_ns = [](int, int step) { return (1 + step * step % 7) * kMs; };
  LoadedRun run = MadeUpJob{.ranks = 3,
                            .steps = 20,
                            .warmup = 0,
                            .source = Source::kTorchProfiler,
                            .transfer_ns = transfer_ns,
                            .clock_ns = wild_clock}
                      .run();
  for (int rank = 0; rank < 3; ++rank) {
    std::vector<Step>& steps = run.ranks[rank].steps;
    steps = {steps.begin() + rank, steps.end() - 2 + rank};
    for (Step& step : steps) step.collectives[0].sequence -= rank;
  }
  // No rank is ever late, so any waiting comes from a wrong match.
  EXPECT_NEAR(merge_run(run).collectives.at(0).wait_s.value_or(-1), 0, 1e-9);
}

TEST(Stragglers, SlowedByFivePercentAreNamedWithTheirCause) {
  for (const int ranks : {2, 3, 16}) {
    const MadeUpJob kernels{.ranks = ranks,
                            .idle_ns = noise(1, kMs),
                            .compute_ns = slower_on(1, 96 * kMs, 5 * kMs),
                            .clock_ns = wild_clock};
    EXPECT_THAT(named_in(merge_run(kernels.run())), ElementsAre(Pair(1, StragglerCause::kSlowKernels)));

    const Report host = merge_run(
        MadeUpJob{.ranks = ranks, .idle_ns = slower_on(0, kMs, 5 * kMs), .clock_ns = wild_clock}.run());
    EXPECT_THAT(named_in(host), ElementsAre(Pair(0, StragglerCause::kSlowHost)));
    ASSERT_THAT(codes_of(host.findings), ElementsAre("straggler"));
    EXPECT_NEAR(host.findings[0].cost_s.value_or(0), 0.005, 1e-9);
  }
}

TEST(Stragglers, AreNamedByTheirKernelsWhileSlowHostsHideTheCost) {
  LoadedRun run =
      MadeUpJob{.ranks = 2, .idle_ns = noise(3, 900 * kMs), .compute_ns = slower_on(1, 100 * kMs, 5 * kMs)}
          .run();
  run.ranks[1].kernels[0].time_ns += run.ranks[1].kernels[0].time_ns / 15;
  EXPECT_THAT(named_in(merge_run(run)), IsEmpty()) << "one slow kernel may only be sharing the GPU";
  run.ranks[1].kernels[1].time_ns += run.ranks[1].kernels[1].time_ns / 20;
  EXPECT_THAT(named_in(merge_run(run)), ElementsAre(Pair(1, StragglerCause::kSlowKernels)));
}

TEST(Stragglers, AreNotHostsThatTrailWithoutBeingSlower) {
  LoadedRun run = MadeUpJob{.ranks = 2, .idle_ns = slower_on(1, kMs, 400 * kMs)}.run();
  for (Step& step : run.ranks[1].steps) step.idle_launching_ns = 400 * kMs;
  EXPECT_THAT(named_in(merge_run(run)), IsEmpty());
  for (Step& step : run.ranks[0].steps) step.host_wait_ns = 25 * kMs;
  EXPECT_THAT(named_in(merge_run(run)), ElementsAre(Pair(1, StragglerCause::kSlowHost)));
}

TEST(Stragglers, WithMoreWorkAreToldFromSlowOnes) {
  LoadedRun run = MadeUpJob{.ranks = 4, .compute_ns = slower_on(3, 96 * kMs, 10 * kMs)}.run();
  for (Step& step : run.ranks[3].steps) step.flops.gemm += step.flops.gemm / 10;
  EXPECT_THAT(named_in(merge_run(run)), ElementsAre(Pair(3, StragglerCause::kMoreWork)));
}

TEST(Stragglers, AreNamedFromAFewStepsAmongManyRanks) {
  const auto idle_ns = [](int rank, int step) { return rank == 5 && step > 0 ? (5 + 5 * step) * kMs : kMs; };
  EXPECT_THAT(named_in(merge_run(MadeUpJob{.ranks = 16, .steps = 4, .warmup = 0, .idle_ns = idle_ns}.run())),
              ElementsAre(Pair(5, StragglerCause::kSlowHost)));
}

// Hosts whose delays are 1% to 10% of the step, and as variable as that. Luck must very seldom be blamed.
TEST(Stragglers, AreNotMadeOfNoise) {
  constexpr unsigned kJobs = 1000;
  unsigned blamed = 0;
  for (unsigned seed = 0; seed < kJobs; ++seed) {
    const MadeUpJob job{
        .ranks = 2 + static_cast<int>(seed % 7), .steps = 14, .idle_ns = noise(seed, (1 + seed % 10) * kMs)};
    blamed += named_in(merge_run(job.run())).empty() ? 0 : 1;
  }
  RecordProperty("blamed", static_cast<int>(blamed));
  EXPECT_LE(blamed, kJobs / 200);
}

TEST(Stragglers, AreNotMadeOfOneStall) {
  const auto idle_ns = [](int rank, int step) { return rank == 1 && step == 5 ? 5000 * kMs : kMs; };
  EXPECT_THAT(named_in(merge_run(MadeUpJob{.ranks = 2, .idle_ns = idle_ns}.run())), IsEmpty());
}

}  // namespace
}  // namespace fastmon
