// When a run has settled, which value a search finds, and what a card's name means.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "estimate/command/cards.h"
#include "estimate/command/model_size.h"
#include "estimate/command/search.h"
#include "estimate/command/stages.h"
#include "estimate/command/verdict.h"
#include "fastmon/gpu_table.h"

namespace fastmon {
namespace {

constexpr int64_t kMiB = 1 << 20, kGiB = 1 << 30;

struct MadeUpStep {
  int64_t peak = 8 * kGiB, least = kGiB, flops = 1'000'000;
};

struct Stop {
  int steps = 0;  // 0: it never came.
  RunEnd end;
};

// Feeds steps until the run is stopped.
Stop stop_of(double step_s, const std::function<MadeUpStep(int)>& step_at, const RunSigns& signs = {},
             const char* method = "optimizer work after backward passes") {
  RankResult rank;
  rank.step_method = method;
  for (int i = 0; i < 600; ++i) {
    const MadeUpStep made = step_at(i);
    Step& step = rank.steps.emplace_back(Step{.end_ns = static_cast<int64_t>((i + 1) * step_s * 1e9)});
    step.flops.gemm = step.flops.executed[1] = made.flops;
    rank.tensors.steps.push_back({made.peak, 64 * kGiB, made.least});
    if (const auto end = judge_run(rank, signs)) return {i + 1, *end};
  }
  return {};
}

MadeUpStep steady(int step) { return {.peak = step == 0 ? 6 * kGiB : 8 * kGiB}; }

TEST(Settling, SteadyStepsEndSoonAndSlowOnesSooner) {
  EXPECT_EQ(stop_of(1, steady).steps, 5);
  EXPECT_EQ(stop_of(1, steady).end.cause, EndCause::kSettled);
  EXPECT_EQ(stop_of(30, steady).steps, 4);
  EXPECT_GT(stop_of(1, steady, {.least_steps = 40}).steps, 40);
}

TEST(Settling, CheapStepsAreWatchedLongEnoughToSeeATenthThatDiffers) {
  EXPECT_GT(stop_of(0.01, steady).steps, 20);
}

TEST(Settling, APeakThatStillRisesIsWaitedFor) {
  const Stop stop = stop_of(1, [](int step) { return MadeUpStep{.peak = std::min(step + 1, 9) * kGiB}; });
  EXPECT_GT(stop.steps, 11);
  EXPECT_EQ(stop.end.cause, EndCause::kSettled);
}

TEST(Settling, ALeakNeverSettlesButKeptScalarsDo) {
  const auto growing = [](int64_t bytes) {
    return [bytes](int step) { return MadeUpStep{8 * kGiB + step * bytes, kGiB + step * bytes}; };
  };
  const Stop leak = stop_of(1, growing(kMiB));
  EXPECT_EQ(leak.end.cause, EndCause::kGrowing);
  EXPECT_EQ(leak.end.growth_bytes, kMiB);
  EXPECT_EQ(stop_of(1, growing(512)).end.cause, EndCause::kSettled);
}

TEST(Settling, VaryingBatchesRunLongerAndSaySo) {
  const Stop stop = stop_of(1, [](int step) {
    const int64_t length = 100 + step * 7 % 13;
    return MadeUpStep{.peak = length * 64 * kMiB, .flops = length};
  });
  EXPECT_GT(stop.steps, 24);
  EXPECT_EQ(stop.end.cause, EndCause::kVarying);
}

TEST(Settling, SequencesThatKeepGrowingAreNotSaidToFit) {
  // Until the fortieth step, the optimizer's peak is the higher one.
  const Stop stop = stop_of(
      0.1, [](int step) { return MadeUpStep{.peak = kMiB * 64 * std::max(step, 40), .flops = 100 + step}; });
  EXPECT_EQ(stop.end.cause, EndCause::kGrowing);
  EXPECT_EQ(stop.end.growth_bytes, 64 * kMiB);
}

TEST(Settling, AnEvaluationBeforeTrainingIsNotTakenForTheJob) {
  const char* passes = "repetition of the work";
  EXPECT_EQ(stop_of(1, steady, {}, passes).end.cause, EndCause::kNoUpdates);
  const Stop stop = stop_of(1, steady, {.made_optimizer = true}, passes);
  EXPECT_GT(stop.steps, 500);
  EXPECT_EQ(stop.end.cause, EndCause::kCutShort);
}

Estimate estimate_needing(int64_t bytes) {
  Estimate estimate{.ranks = {{.capacity_bytes = 80 * kGiB, .taken_bytes = bytes}}};
  estimate.report.ranks.emplace_back();
  estimate.fit = bytes <= 80 * kGiB ? Fit::kFits : Fit::kTooLarge;
  return estimate;
}

Estimate verdict_with(int64_t bytes, const IdleWeights& idle) {
  Estimate estimate = estimate_needing(bytes);
  estimate.ranks[0].idle = idle;
  decide_fit(estimate);
  return estimate;
}

TEST(Verdict, WeightsWithoutAGradientAreNeverPassedOver) {
  const Estimate roomy = verdict_with(78 * kGiB, {.parameters = 1000, .bytes = kGiB});
  EXPECT_EQ(roomy.verdict, "fits, 2.0 GiB to spare");
  EXPECT_EQ(std::ranges::count(roomy.caveats, "idle_weights", &Warning::code), 1);
  EXPECT_EQ(verdict_with(78 * kGiB, {.parameters = 1000, .bytes = 3 * kGiB}).fit, Fit::kUndecided);
  EXPECT_EQ(verdict_with(kGiB, {.parameters = 1000, .unused = 1000, .bytes = kMiB}).fit, Fit::kUndecided);
  EXPECT_EQ(verdict_with(81 * kGiB, {.parameters = 1000, .unused = 1000, .bytes = kMiB}).fit, Fit::kTooLarge);
}

TEST(Search, NeverOffersAnUndecidedValue) {
  const Estimate found = search_largest({1, 64}, [](int64_t value) {
    return verdict_with(value * kGiB, {.parameters = 1000, .bytes = 50 * kGiB});
  });
  EXPECT_EQ(found.search->largest, 30);
  const auto next = std::ranges::find(found.search->trials, 31, &SearchTrial::value);
  EXPECT_EQ(next->fit, Fit::kUndecided);
  EXPECT_FALSE(next->doubt.empty());
}

TEST(ModelSize, TheOptimizersCountOnlyTakesOffPadding) {
  // Linear(100, 10) over 8 ranks, of which the first holds 2 rows.
  const WeightShape matrix{WeightRole::kMatrix, DataType::kF32, true, 1, 10, 100};
  const WeightShape bias{WeightRole::kOther, DataType::kF32, true, 1, 16};
  for (const auto& [trained, counted] : {std::pair{1010, 1010}, {0, 1016}, {202, 1016}, {2000, 1016}}) {
    RankModel rank{.stage = {1616},
                   .stage_trainable = {1616},
                   .models = {{1616, 1616, int64_t{4} * 1616, {{1, {matrix, bias}}}}},
                   .shard = {.size = 8}};
    EXPECT_EQ(drop_padding(rank, trained), trained == 1010);
    EXPECT_EQ(rank.stage.value, counted);
    EXPECT_EQ(rank.models[0].bytes, 4 * counted);
  }
}

TEST(Search, FindsWhatTryingEveryValueFinds) {
  std::mt19937 random(7);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  for (int round = 0; round < 400; ++round) {
    const int64_t base = below(90) * kGiB, slope = below(400) * kMiB, curve = below(3) * kMiB;
    const int64_t stair = 1 + below(2) * below(50), low = below(5), high = low + below(1000);
    const auto needs = [&](int64_t value) {
      return base + value / stair * stair * slope + value * value * curve;
    };
    std::optional<int64_t> expected;
    for (int64_t value = low; value <= high && needs(value) <= 80 * kGiB; ++value) expected = value;

    const Estimate found =
        search_largest({low, high}, [&](int64_t value) { return estimate_needing(needs(value)); });
    ASSERT_EQ(found.search->largest, expected) << round;
    EXPECT_EQ(found.ranks[0].taken_bytes, needs(expected.value_or(low)));
    EXPECT_LE(found.search->trials.size(), curve == 0 && stair == 1 && slope > 0 ? 5U : 24U) << round;
  }
}

TEST(Search, RefusesWhatIsNoRange) {
  for (const char* text : {"64", "1..", "..4", "8..2", "-1..4", "1...4", "1..4x", "1..99999999999999999999"})
    EXPECT_THROW(parse_range(text), std::invalid_argument) << text;
  EXPECT_EQ(with_value({"--batch={}", "{}x{}"}, 12), (std::vector<std::string>{"--batch=12", "12x12"}));
}

TEST(Cards, ShortNamesMeanTheCardsThatClustersHave) {
  const std::pair<const char*, const char*> names[] = {{"H100", "NVIDIA H100 80GB HBM3"},
                                                       {"h100-sxm", "NVIDIA H100 80GB HBM3"},
                                                       {"h100-pcie", "NVIDIA H100 PCIe"},
                                                       {"A100", "NVIDIA A100-SXM4-80GB"},
                                                       {"a100-40gb", "NVIDIA A100-SXM4-40GB"},
                                                       {"a100_pcie_80g", "NVIDIA A100 80GB PCIe"},
                                                       {"a10", "NVIDIA A10"},
                                                       {"H20", "NVIDIA H20"},
                                                       {"rtx4090", "NVIDIA GeForce RTX 4090"},
                                                       {"v100-16gb", "Tesla V100-SXM2-16GB"}};
  for (const auto& [name, card] : names) EXPECT_EQ(card_named(name), card);
  for (const GpuSpec& card : kGpus) EXPECT_EQ(card_named(card.name), card.name);
  for (const char* name : {"", "80gb", "h100-40gb", "H1000", "nvidia"})
    EXPECT_THROW(card_named(name), std::invalid_argument) << name;
}

TEST(Stages, ARingIsNoPipeline) {
  const Transfer to_next{true, 1, 4, 0, 1}, from_last{false, 3, 4, 0, 3}, to_stage{true, 4, 3, 0, 1};
  EXPECT_TRUE(neighbouring_stages({}, {to_next, from_last}, false).empty());
  EXPECT_EQ(neighbouring_stages({}, {to_stage}, false), std::set{4});
  const RankModel stage{.links = {{.group = {.rank = 0, .size = 3}, .peer = 1, .sends = true}}};
  EXPECT_EQ(neighbouring_stages(stage, {to_next, from_last, to_stage}, false), std::set{4});
}

}  // namespace
}  // namespace fastmon
