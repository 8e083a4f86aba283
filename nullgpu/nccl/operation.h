// One collective, send or receive.
#pragma once

#include <nccl.h>

#include <cstdint>
#include <vector>

namespace nullgpu {

enum class Function : uint8_t {
  kAllReduce,
  kReduceScatter,
  kReduce,
  kAllGather,
  kBroadcast,
  kSend,
  kRecv,
  // These three become sends and receives.
  kAlltoAll,
  kGather,
  kScatter
};

const char* function_name(Function function);

struct Operation {
  Function function;
  const void* send;
  void* receive;
  size_t count;
  ncclDataType_t type;
  int peer = 0;  // Or the root.
  ncclRedOp_t reduction = ncclSum;
  double scale = 1;  // Multiplies this rank's input to a sum.
  Function called_as = function;
  void* profiler_event = nullptr;

  bool is_point_to_point() const { return function >= Function::kSend; }
  bool reduces() const { return function <= Function::kReduce; }
  size_t bytes() const;
};

size_t element_bytes(ncclDataType_t type);

// Reduces equally long inputs element by element. A null input is all zeros.
struct ReductionInput {
  const char* data;
  double scale;
};
void reduce(const Operation& operation, const std::vector<ReductionInput>& inputs, char* result);

double load_element(ncclDataType_t type, const char* element);

}  // namespace nullgpu
