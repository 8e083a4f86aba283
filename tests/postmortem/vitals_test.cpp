// What inference keeps of a rank's last moments.
#include <gtest/gtest.h>

#include <random>

#include "analyzer/infer/format/vitals_format.h"
#include "analyzer/infer/vitals/vitals_watch.h"
#include "analyzer/read/fastmon/vitals_lines.h"

namespace fastmon {
namespace {

constexpr KernelId kPlain = 1, kAdam = 2;

class Watched {
 public:
  Watched() {
    kernels_.add({kPlain, "plain"});
    kernels_.add({kAdam, "multi_tensor_apply_kernel<FusedAdamMathFunctor>"});
  }

  void add(decltype(Event::what) what, Phase phase = Phase::kUnknown) {
    watch.add({.time_ns = now_ns += 1000, .phase = phase, .what = std::move(what)}, kernels_);
  }

  void launch(KernelId kernel, uint32_t stream = 7) {
    add(Launch{.kernel = kernel, .correlation = ++correlation, .stream = stream});
  }

  Vitals vitals() const { return watch.vitals(kernels_, VitalsWatch::kLongAfterNs); }

  VitalsWatch watch;
  int64_t now_ns = 0;
  uint32_t correlation = 0;

 private:
  KernelTable kernels_;
};

TEST(Position, RunsAheadOfTheFinderThroughAccumulatedPasses) {
  Watched rank;
  for (int step = 0; step < 6; ++step) {
    for (int pass = 0; pass < 3; ++pass) {
      rank.add(Gemm{});
      EXPECT_EQ(rank.vitals().last.step, step);
      EXPECT_EQ(rank.vitals().last.phase, Phase::kForward);
      rank.add(Gemm{}, Phase::kBackward);
      rank.watch.take_count({.steps = step, .passes_per_step = step > 0 ? 3 : 0, .passes_since = pass + 1});
      EXPECT_EQ(rank.vitals().last.step, step);
    }
    // Once the passes of a step are known, its update need not have a telling name.
    rank.launch(step < 2 ? kAdam : kPlain);
  }
}

TEST(Position, AGatherOfWeightsBelongsToTheStepThatItPrecedes) {
  for (const bool sharded_weights : {true, false}) {
    Watched rank;
    rank.add(Communicator{1, 1, 0, 2});
    const auto gather = [&] {
      rank.add(Collective{0, CollectiveKind::kAllGather, DataType::kBf16, 1, -1, 64});
    };
    rank.add(Gemm{});
    if (sharded_weights) gather();
    rank.add(Gemm{}, Phase::kBackward);
    rank.launch(kAdam);
    gather();
    rank.add(Gemm{});
    EXPECT_EQ(rank.vitals().queues[0].latest.back().step, sharded_weights ? 1 : 0);
  }
}

TEST(InFlight, IsWhatNoTimeHasCoveredWhileIdsWrapAround) {
  Watched rank;
  rank.correlation = UINT32_MAX - 2;
  for (int i = 0; i < 5; ++i) rank.launch(kPlain);
  rank.launch(kAdam, 8);
  rank.watch.add_error({{rank.now_ns}}, 0, true);
  rank.add(GpuTime{.correlation = 1, .stream = 7, .end_ns = 10});
  // An abort ends this one after the error.
  rank.add(GpuTime{.correlation = 3, .stream = 8, .end_ns = rank.now_ns + 10});
  EXPECT_EQ(rank.vitals().error.value_or(CallError{}).launches_in_flight, 2);
}

TEST(OutOfMemoryState, ARefusalThatTheAllocatorGetsRoundIsNone) {
  Watched rank;
  rank.add(DeviceMemory{.bytes = 100, .failed = true});
  EXPECT_TRUE(rank.vitals().oom);
  rank.add(DeviceMemory{.bytes = -200});
  rank.add(DeviceMemory{.bytes = 100});
  EXPECT_FALSE(rank.vitals().oom);
}

TEST(VitalsLine, ComesBackWholeAndSurvivesDamage) {
  Watched rank;
  rank.add(Communicator{1, UINT64_MAX, 0, 2});
  for (CallId call = 1; call < 9; ++call)
    rank.add(Collective{call, CollectiveKind::kAllGather, DataType::kBf16, 1, -1, call % 3 + 1});
  rank.add(OutOfMemory{1, 2, 3});
  rank.watch.add_error({{5}, "a \"call\"\n", "NAME", 700}, 1, true);
  const std::string line = vitals_line(rank.vitals());
  const Vitals back = parse_vitals(line).value_or(Vitals{});
  EXPECT_EQ(vitals_line(back), line);
  ASSERT_EQ(back.queues.size(), 1U);
  EXPECT_EQ(back.queues[0].hash, UINT64_MAX);
  EXPECT_EQ(back.queues[0].latest.back().time_ns, 9000);

  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::string damaged = line;
    damaged[random() % damaged.size()] = "0123456789-\"[]{}"[random() % 16];
    for (const CollectiveQueue& queue : parse_vitals(damaged).value_or(Vitals{}).queues) {
      for (const EnqueuedCall& entry : queue.latest) ASSERT_LT(entry.call, queue.calls.size());
    }
  }
}

}  // namespace
}  // namespace fastmon
