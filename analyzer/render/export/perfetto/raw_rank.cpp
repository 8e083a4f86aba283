#include "analyzer/render/export/perfetto/raw_rank.h"

#include <algorithm>

namespace fastmon {
namespace {

void set_level(std::vector<MemoryLevel>& levels, int64_t time_ns, int64_t bytes) {
  if (bytes >= 0 && (levels.empty() || levels.back().bytes != bytes)) levels.push_back({time_ns, bytes});
}

void change_level(std::vector<MemoryLevel>& levels, int64_t time_ns, int64_t bytes) {
  int64_t sum = 0;
  if (!__builtin_add_overflow(levels.empty() ? 0 : levels.back().bytes, bytes, &sum))
    levels.push_back({time_ns, sum});
}

}  // namespace

void RawRanks::begin(const ProcessInfo& process) {
  process_ = process;
  kernels_ = std::make_shared<KernelTable>();
}

void RawRanks::add(Event&& event) {
  if (const auto* name = event.as<KernelName>()) return kernels_->add(*name);
  const auto* time = event.as<GpuTime>();
  const auto* tensor = event.as<TensorMemory>();
  const auto* memory = event.as<DeviceMemory>();
  if (event.device < 0 || (!time && !tensor && !memory)) return;
  RawRank& rank = ranks_[{process_.host, process_.pid, event.device}];
  rank.kernels = kernels_;
  if (time) rank.work.push_back(*time);
  if (memory && !memory->failed) change_level(rank.from_driver, event.time_ns, memory->bytes);
  if (!tensor) return;
  if (tensor->allocated_bytes < 0) change_level(rank.grown, event.time_ns, tensor->bytes);
  set_level(rank.allocated, event.time_ns, tensor->allocated_bytes);
  set_level(rank.reserved, event.time_ns, tensor->reserved_bytes);
}

RawRank RawRanks::take(const RankFacts& rank) {
  RawRank raw = std::move(ranks_[{rank.process.host, rank.process.pid, rank.device_index}]);
  std::ranges::stable_sort(raw.work, {}, &GpuTime::start_ns);
  return raw;
}

}  // namespace fastmon
