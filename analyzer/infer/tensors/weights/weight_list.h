// Accounts for every lasting tensor that the followed steps touched: it is a weight, optimizer state, a
// buffer or data, or else goes to the remainder.
//
// A trainable weight is read by the forward pass and then updated from gradients. That leaves out optimizer
// state, master copies and gradients, which the forward pass never reads, and buffers, which no gradient
// reaches. A frozen weight can only be told from a buffer or from data by how it is used.
#pragma once

#include <cstdint>
#include <vector>

#include "analyzer/infer/tensors/weights/evidence.h"
#include "analyzer/infer/tensors/weights/exchanges.h"
#include "analyzer/infer/tensors/weights/remainder.h"

namespace fastmon {

struct Weight {
  SliceId slice = kNone;  // kNone: the kernels that read it hide their operands.
  Allocation* allocation = nullptr;
  DataType type = DataType::kUnknown;
  int64_t elements = 0, trainable = 0, bytes = 0;  // On this rank.
  int32_t shards = 1;
  uint32_t gathered_over = 0;  // The communicator over which it is a shard.
  int32_t episode = 0;
  uint64_t serial = 0;                    // Of its first allocation.
  int64_t read_at = -1, updated_at = -1;  // The latest steps, as Evidence counts them.
  std::vector<UseId> uses;                // By offset.
};

struct WeightList {
  std::vector<Weight> weights;  // In order of first read.
  Remainder remainder;
};

// Marks the allocations that hold weights.
WeightList list_weights(const Evidence& evidence, const Exchanges& exchanges, LiveAllocations& live);

// How much of the weight, with all its shards, lies between its use of this index and the next.
int64_t elements_of_use(const Weight& weight, size_t index, const Evidence& evidence);

}  // namespace fastmon
