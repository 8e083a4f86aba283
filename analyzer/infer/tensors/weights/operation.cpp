#include "analyzer/infer/tensors/weights/operation.h"

#include <algorithm>
#include <span>

namespace fastmon {
namespace {

// For a kernel whose name gives no type: a whole tensor's follows from its allocation's size.
int64_t element_bytes(const Allocation& allocation, Address address, int64_t elements) {
  if (allocation.type != DataType::kUnknown) return bytes_of(allocation.type, 1);
  if (address != allocation.address || elements < kSmallestAllocation) return 0;
  for (const int64_t size : {8, 4, 2, 1}) {
    if (allocation.fits(elements * size)) return size;
  }
  return 0;
}

void add(std::vector<Touch>& touches, const Touch& touch) {
  if (touch) touches.push_back(touch);
}

// Nothing says which pointer is an output, but an allocation that nothing has written yet can only be one.
Operation of_pointers(std::span<const Operand> tensors, LiveAllocations& live) {
  Operation operation;
  for (const Operand& tensor : tensors) {
    const Touch one = touch(live, tensor.address, tensor.elements, tensor.type);
    if (!one) continue;
    const bool output =
        tensor.access == Access::kWrite || (tensor.access == Access::kUnknown && !one.allocation->written);
    (output                           ? operation.writes
     : tensor.access == Access::kRead ? operation.reads
                                      : operation.unsure)
        .push_back(one);
  }
  return operation;
}

Operation of_elements(std::span<const Operand> tensors, bool dense, bool in_place, LiveAllocations& live) {
  Operation operation{.elements = tensors.empty() ? 0 : tensors[0].elements, .elementwise = true};
  for (const Operand& tensor : tensors) {
    const bool output =
        tensor.access == Access::kWrite || (tensor.access == Access::kUnknown && &tensor == tensors.data());
    const Touch one = touch(live, tensor.address, output || dense ? tensor.elements : 0, tensor.type);
    add(output ? operation.writes : operation.reads, one);
    if (output && in_place && one && one.allocation->written) operation.reads.push_back(one);
  }
  return operation;
}

}  // namespace

bool is_tensor(std::initializer_list<int64_t> sizes) {
  int64_t room = int64_t{1} << 40;
  for (const int64_t size : sizes) room = size > 0 ? room / size : 0;
  return room > 0;
}

Touch touch(LiveAllocations& live, Address address, int64_t elements, DataType type) {
  Allocation* allocation = range_holding(live, address);
  if (allocation == nullptr) return {};
  Touch touch{allocation, address, 0, type};
  const auto room = static_cast<int64_t>(allocation->end() - address);
  if (elements > 0 && elements / 2 <= room) {
    touch.bytes = type == DataType::kUnknown ? elements * element_bytes(*allocation, address, elements)
                                             : bytes_of(type, elements);
    if (touch.bytes > room) touch.bytes = 0;
  }
  if (touch.bytes > 0)
    allocation->used_bytes = std::max(allocation->used_bytes, allocation->bytes - room + touch.bytes);
  // Kernels that move raw bytes, and views of mixed buffers, name an integer type for floating data.
  if (is_floating(type)) allocation->type = type == DataType::kTf32 ? DataType::kF32 : type;
  if (is_floating(allocation->type) &&
      (type == DataType::kUnknown || type == DataType::kI8 || type == DataType::kTf32)) {
    touch.type = allocation->type;
  }
  return touch;
}

size_t operation_count(const Operands& operands) {
  if (operands.layout != OperandLayout::kForeach) return 1;
  return operands.lists == 0 ? 0 : operands.tensors.size() / operands.lists;
}

Operation operation_of(const Operands& operands, size_t index, const KernelInfo& kernel,
                       LiveAllocations& live) {
  const std::span<const Operand> tensors = operands.tensors;
  const bool copies = kernel.has(KernelTrait::kCopies);
  Operation operation;
  if (operands.layout == OperandLayout::kForeach) {
    const bool in_place = !copies && !kernel.has(KernelTrait::kFills);
    operation = of_elements(tensors.subspan(index * operands.lists, operands.lists), true, in_place, live);
  } else if (operands.layout == OperandLayout::kElementwise) {
    // The strided kernel may broadcast its inputs; the other two run on dense tensors alone.
    const bool dense = kernel.has(KernelTrait::kDenseOperands);
    operation = of_elements(tensors, dense, false, live);
  } else {
    operation = of_pointers(tensors, live);
  }
  operation.copies = copies;
  operation.fills = kernel.has(KernelTrait::kFills);
  operation.kernel = &kernel;
  return operation;
}

Operation operation_of(const Launch& launch, LiveAllocations& live) {
  Operation operation{.elementwise = true,
                      .copies = launch.kind == LaunchKind::kCopy,
                      .fills = launch.kind == LaunchKind::kMemset,
                      .from_host = launch.direction == CopyDirection::kHostToDevice};
  Touch from = touch(live, launch.from, launch.size, DataType::kI8);
  Touch to = touch(live, launch.to, launch.size, DataType::kI8);
  if (from && to && to.type == DataType::kI8 && is_floating(from.type))
    to.type = to.allocation->type = from.type;
  for (Touch* side : {&from, &to}) {
    if (side->type == DataType::kI8) side->type = DataType::kUnknown;
    if (side->type != DataType::kUnknown) operation.elements = launch.size / bytes_of(side->type, 1);
  }
  add(operation.reads, from);
  add(operation.writes, to);
  return operation;
}

}  // namespace fastmon
