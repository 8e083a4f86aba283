// Picks the weights from among the lasting tensors.
//
// A trainable weight is read by the forward pass and then updated. That leaves out optimizer state, master
// copies and gradients, which the forward pass never reads, and buffers, which no update writes.
// A frozen weight can only be told from a buffer or from data by how it is used.
#pragma once

#include <cstdint>
#include <vector>

#include "analyzer/infer/tensors/weights/evidence.h"
#include "analyzer/infer/tensors/weights/exchanges.h"

namespace fastmon {

struct Weight {
  SliceId slice = kNone;
  Allocation* allocation = nullptr;
  DataType type = DataType::kUnknown;
  int64_t elements = 0, trainable = 0, bytes = 0;  // On this rank.
  int32_t shards = 1;
  int32_t episode = 0;
  std::vector<UseId> uses;  // By offset.
};

struct WeightList {
  std::vector<Weight> weights;  // In order of first read.
  bool padded = false;          // Some lie in flat buffers that are cut up for the ranks.
  bool rounded = false;  // Some trainable ones were sized by their allocations, or typed by their neighbours.
  bool from_host = false;  // Some are updated by copies from the CPU.
  bool unshaped = false;   // Of some, only the bytes are known.
  bool packed = false;     // Some are stored in fewer bits than they are used in.
};

WeightList list_weights(const Evidence& evidence, const Exchanges& exchanges, LiveAllocations& live);

// How much of the weight, with all its shards, lies between its use of this index and the next.
int64_t elements_of_use(const Weight& weight, size_t index, const Evidence& evidence);

}  // namespace fastmon
