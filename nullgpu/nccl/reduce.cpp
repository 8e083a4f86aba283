// NCCL's element types and reductions.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "nullgpu/nccl/operation.h"

namespace nullgpu {
namespace {

// Calls the function with an element of the type, and a wider one to compute in.
template <class Visit>
auto with_type(ncclDataType_t type, const Visit& visit) {
  switch (type) {
    case ncclInt8:
      return visit(int8_t{}, int64_t{});
    case ncclUint8:
      return visit(uint8_t{}, uint64_t{});
    case ncclInt32:
      return visit(int32_t{}, int64_t{});
    case ncclUint32:
      return visit(uint32_t{}, uint64_t{});
    case ncclInt64:
      return visit(int64_t{}, __int128_t{});
    case ncclUint64:
      return visit(uint64_t{}, __uint128_t{});
    case ncclFloat16:
      return visit(__half{}, float{});
    case ncclBfloat16:
      return visit(__nv_bfloat16{}, float{});
    case ncclFloat8e4m3:
      return visit(__nv_fp8_e4m3{}, float{});
    case ncclFloat8e5m2:
      return visit(__nv_fp8_e5m2{}, float{});
    case ncclFloat32:
      return visit(float{}, float{});
    default:
      return visit(double{}, double{});
  }
}

template <class Element, class Wide>
Wide load(const char* data, size_t index) {
  Element element{};
  if (data != nullptr)
    std::memcpy(static_cast<void*>(&element), data + index * sizeof element, sizeof element);
  return static_cast<Wide>(element);  // NOLINT(bugprone-signed-char-misuse): ncclInt8 is a number.
}

template <class Wide>
Wide combine(ncclRedOp_t reduction, Wide left, Wide right) {
  switch (reduction) {
    case ncclProd:
      return left * right;
    case ncclMax:
      return std::max(left, right);
    case ncclMin:
      return std::min(left, right);
    default:
      return left + right;
  }
}

}  // namespace

const char* function_name(Function function) {
  return std::array{
      "AllReduce", "ReduceScatter", "Reduce",   "AllGather", "Broadcast",
      "Send",      "Recv",          "AlltoAll", "Gather",    "Scatter"}[static_cast<size_t>(function)];
}

size_t element_bytes(ncclDataType_t type) {
  return with_type(type, [](auto element, auto) { return sizeof element; });
}

size_t Operation::bytes() const { return count * element_bytes(type); }

double load_element(ncclDataType_t type, const char* element) {
  return with_type(type, [&]<class Element, class Wide>(Element, Wide) {
    return static_cast<double>(load<Element, Wide>(element, 0));
  });
}

void reduce(const Operation& operation, const std::vector<ReductionInput>& inputs, char* result) {
  with_type(operation.type, [&]<class Element, class Wide>(Element, Wide) {
    for (size_t index = 0; index < operation.count; ++index) {
      const auto input = [&](size_t rank) {
        return load<Element, Wide>(inputs[rank].data, index) * static_cast<Wide>(inputs[rank].scale);
      };
      Wide total = input(0);
      for (size_t rank = 1; rank < inputs.size(); ++rank)
        total = combine(operation.reduction, total, input(rank));
      if (operation.reduction == ncclAvg) total /= static_cast<Wide>(inputs.size());
      const auto element = static_cast<Element>(total);
      std::memcpy(result + index * sizeof element, &element, sizeof element);
    }
  });
}

}  // namespace nullgpu
