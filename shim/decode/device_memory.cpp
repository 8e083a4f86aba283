#include "shim/decode/device_memory.h"

namespace fastmon::shim {

std::vector<DeviceMemoryMap::Change> DeviceMemoryMap::apply(const MemoryCall& call, int16_t device) {
  std::vector<Change> changes;
  const Change asked{device, {call.address, call.bytes, call.kind == MemoryCall::kRefused, call.pooled}};
  const Address end = call.address + static_cast<Address>(call.bytes);
  const auto handle = handles_.find(call.handle);
  switch (call.kind) {
    case MemoryCall::kRefused:
      return {asked};
    case MemoryCall::kAllocate:
      if (call.bytes == 0) break;
      ranges_[call.address] = {end, std::make_shared<Block>(Block{asked, 1, 0})};
      return {asked};
    case MemoryCall::kCreate:
      handles_[call.handle] = std::make_shared<Block>(Block{asked, 1, 1});
      return {asked};
    case MemoryCall::kMap: {
      const Range& range = ranges_[call.address] = {end, handle != handles_.end() ? handle->second : nullptr};
      if (range.block) ++range.block->holders;
      break;
    }
    case MemoryCall::kRetain:
      if (const Range* range = range_at(call.address); range != nullptr && range->block) {
        ++range->block->holders;
        ++range->block->handles;
        handles_[call.handle] = range->block;
      }
      break;
    case MemoryCall::kRelease:
      if (handle == handles_.end()) break;
      let_go(handle->second, changes);
      if (--handle->second->handles == 0) handles_.erase(handle);
      break;
    case MemoryCall::kFree:
    case MemoryCall::kUnmap:  // One call may span several mappings.
      for (auto range = ranges_.lower_bound(call.address);
           range != ranges_.end() && (range->first == call.address || range->first < end);) {
        let_go(range->second.block, changes);
        range = ranges_.erase(range);
      }
      break;
  }
  return changes;
}

const DeviceMemoryMap::Range* DeviceMemoryMap::range_at(Address address) const {
  if (ranges_.empty() || address < ranges_.begin()->first) return nullptr;
  const Range& range = std::prev(ranges_.upper_bound(address))->second;
  return address < range.end ? &range : nullptr;
}

void DeviceMemoryMap::let_go(const std::shared_ptr<Block>& block, std::vector<Change>& changes) {
  if (!block || --block->holders > 0) return;
  DeviceMemory& memory = changes.emplace_back(block->taken).memory;
  memory.bytes = -memory.bytes;
}

}  // namespace fastmon::shim
