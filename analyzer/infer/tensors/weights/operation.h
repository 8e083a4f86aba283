// One piece of work, as the ranges of live allocations that it reads and writes.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "analyzer/infer/tensors/live_allocations.h"
#include "fastmon/kernel_table.h"

namespace fastmon {

struct Touch {
  Allocation* allocation = nullptr;
  Address address = 0;
  int64_t bytes = 0;  // 0: not known.
  DataType type = DataType::kUnknown;

  explicit operator bool() const { return allocation != nullptr; }
  Address end() const { return bytes > 0 ? address + static_cast<Address>(bytes) : allocation->end(); }
};

struct Operation {
  std::vector<Touch> reads, writes;
  std::vector<Touch> unsure;  // Read, and perhaps written.
  int64_t elements = 0;  // Of elementwise work, where each output follows from the same place of the inputs.
  bool elementwise = false;
  bool copies = false;  // It moves or casts values, and changes none.
  bool fills = false;   // With a constant.
  bool from_host = false;
  const KernelInfo* kernel = nullptr;
};

// False for sizes that give no elements, or more than any card holds.
bool is_tensor(std::initializer_list<int64_t> sizes);

// Empty where the address lies in no live allocation.
Touch touch(LiveAllocations& live, Address address, int64_t elements, DataType type);

// A foreach kernel is one operation for each of its rows.
size_t operation_count(const Operands& operands);
Operation operation_of(const Operands& operands, size_t index, const KernelInfo& kernel,
                       LiveAllocations& live);

// Of a copy or a memset.
Operation operation_of(const Launch& launch, LiveAllocations& live);

}  // namespace fastmon
