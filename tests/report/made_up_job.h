// Ranks of a data-parallel job whose every time follows from a few numbers, so that tests know the answers.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "analyzer/report/merge_run.h"

namespace fastmon {

inline constexpr int64_t kMs = 1'000'000;

constexpr size_t slot(DataType type) { return static_cast<size_t>(type); }
constexpr size_t slot(KernelClass kind) { return static_cast<size_t>(kind); }

// Each step idles, computes, and then waits for all ranks in one all-reduce that nothing overlaps.
// By default: 1 + 96 + 3 = 100 ms, of which the model's FLOPs at an A100's peak would take 50.
struct MadeUpJob {
  using Time = std::function<int64_t(int rank, int step)>;

  int ranks = 1, steps = 10, warmup = 2;
  std::string device = "NVIDIA A100-SXM4-80GB";
  Source source = Source::kShim;
  Time idle_ns = [](int, int) { return kMs; };
  Time compute_ns = [](int, int) { return 96 * kMs; };
  Time transfer_ns = [](int, int) { return 3 * kMs; };  // Asked of rank 0 only.
  Time clock_ns = [](int, int) { return 0; };           // What a rank's clock is ahead by.
  int64_t flops = 15'600'000'000'000;
  int64_t reduced_bytes = 300'000'000;

  Step step_of(int rank, int index, int64_t start_ns, int64_t end_ns) const {
    const int64_t idle = idle_ns(rank, index), compute = compute_ns(rank, index);
    const int64_t clock = clock_ns(rank, index);
    Step step{
        .start_ns = start_ns + clock, .end_ns = end_ns + clock, .warmup = index < warmup, .gpu_timed = true};
    step.flops.gemm = step.flops.executed[slot(DataType::kBf16)] = step.flops.model[slot(DataType::kBf16)] =
        flops;
    step.timeline = {compute, end_ns - start_ns - idle - compute, 0, idle};
    step.kernel_ns[slot(KernelClass::kMatrix)] = compute * 3 / 4;
    step.kernel_ns[slot(KernelClass::kOther)] = compute / 4;
    step.launches = 1000;
    step.collectives = {{CollectiveKind::kAllReduce, DataType::kF32, 1, -1, index, reduced_bytes,
                         step.start_ns + idle + compute, step.end_ns}};
    return step;
  }

  LoadedRun run() const {
    LoadedRun run;
    for (int rank = 0; rank < ranks; ++rank) {
      RankResult& result = run.ranks.emplace_back();
      result.process = {.source = source,
                        .path = "trace" + std::to_string(rank),
                        .host = "node",
                        .pid = 100 + rank,
                        .rank = rank,
                        .world_size = ranks};
      result.device.name = device;
      result.communicators = {{1, 0xabc, rank, ranks}};
      result.whole.launches = int64_t{1000} * steps;
      const int64_t settled = steps - warmup;
      result.kernels = {{{"gemm<128>", "gemm", KernelClass::kMatrix}, 100 * settled, 72 * kMs * settled},
                        {{"add<float>", "add"}, 900 * settled, 24 * kMs * settled}};
    }
    int64_t start_ns = 0;
    for (int step = 0; step < steps; ++step) {
      int64_t slowest_ns = 0;
      for (int rank = 0; rank < ranks; ++rank)
        slowest_ns = std::max(slowest_ns, idle_ns(rank, step) + compute_ns(rank, step));
      const int64_t end_ns = start_ns + slowest_ns + transfer_ns(0, step);
      for (int rank = 0; rank < ranks; ++rank)
        run.ranks[rank].steps.push_back(step_of(rank, step, start_ns, end_ns));
      start_ns = end_ns;
    }
    return run;
  }

  template <typename Change>
  LoadedRun run_with_steps(Change change) const {
    LoadedRun changed = run();
    for (RankResult& rank : changed.ranks) std::ranges::for_each(rank.steps, change);
    return changed;
  }
};

template <typename Item>
std::vector<std::string> codes_of(const std::vector<Item>& items) {
  std::vector<std::string> codes;
  codes.reserve(items.size());
  for (const Item& item : items) codes.push_back(item.code);
  return codes;
}

// Compares as unequal to everything if the figure is absent.
inline double value_of(const Figure<double>& figure) { return figure.value.value_or(-1); }

}  // namespace fastmon
