// Follows the driver's memory calls, whose frees carry no size, and knows which addresses are on a device.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "shim/record/records.h"

namespace fastmon::shim {

class DeviceMemoryMap {
 public:
  struct Change {
    int16_t device;
    DeviceMemory memory;
  };

  std::vector<Change> apply(const MemoryCall& call, int16_t device);

  bool contains(Address address) const { return range_at(address) != nullptr; }

 private:
  // Memory lives until its last handle is released and its last mapping is gone.
  struct Block {
    Change taken;
    int64_t holders = 0, handles = 0;
  };

  struct Range {
    Address end;
    std::shared_ptr<Block> block;  // Null for memory that another process made.
  };

  const Range* range_at(Address address) const;
  static void let_go(const std::shared_ptr<Block>& block, std::vector<Change>& changes);

  std::map<Address, Range> ranges_;
  std::unordered_map<uint64_t, std::shared_ptr<Block>> handles_;
};

}  // namespace fastmon::shim
