// What a timeline needs of a rank beyond the report: its single kernels and allocations.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "analyzer/infer/rank_result.h"

namespace fastmon {

struct MemoryLevel {
  int64_t time_ns = 0, bytes = 0;
};

struct RawRank {
  std::shared_ptr<const KernelTable> kernels = std::make_shared<KernelTable>();
  std::vector<GpuTime> work;                     // In order of start.
  std::vector<MemoryLevel> allocated, reserved;  // The allocator's totals.
  std::vector<MemoryLevel> grown;                // Where a trace gives no totals: the sum of its changes.
  std::vector<MemoryLevel> from_driver;
};

// The ranks of one file.
class RawRanks final : public EventSink {
 public:
  void begin(const ProcessInfo& process) override;
  void add(Event&& event) override;

  RawRank take(const RankFacts& rank);

 private:
  using Key = std::tuple<std::string, int64_t, int>;  // Host, process and device.

  std::map<Key, RawRank> ranks_;
  ProcessInfo process_;
  std::shared_ptr<KernelTable> kernels_;
};

}  // namespace fastmon
