#include "shim/decode/operands.h"

#include <algorithm>
#include <unordered_set>

namespace fastmon::shim {
namespace {

// PyTorch's TensorInfo: an address, 25 sizes, 25 strides and the number of dimensions.
constexpr size_t kMostIndexDimensions = 25;
constexpr size_t tensor_info_bytes(size_t width) {
  return sizeof(Address) + 2 * kMostIndexDimensions * width + 8;
}
constexpr bool is_tensor_info(size_t bytes) {
  return bytes == tensor_info_bytes(4) || bytes == tensor_info_bytes(8);
}

class PointerList {
 public:
  explicit PointerList(const DeviceMemoryMap& memory) : memory_(memory) {}

  void scan(const Argument& argument, size_t begin, size_t end) {
    for (size_t offset = begin; offset + sizeof(Address) <= std::min(end, argument.size());
         offset += sizeof(Address)) {
      const auto address = argument.read<Address>(offset);
      if (memory_.contains(address) && seen_.insert(address).second) found_.tensors.push_back({address});
    }
  }

  Operands take() { return std::move(found_); }

 private:
  const DeviceMemoryMap& memory_;
  std::unordered_set<Address> seen_;
  Operands found_;
};

// Unused slots of a struct hold whatever was on the host's stack, which is often a stale device address. So
// `used(arguments, index)` says which bytes of each argument to search.
template <typename UsedBytes>
OperandDecoder pointer_decoder(UsedBytes used) {
  return [used](const Arguments& arguments, const DeviceMemoryMap& memory) {
    PointerList pointers(memory);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments.parameters[i].offset % sizeof(Address) != 0) continue;
      const auto [begin, end] = used(arguments, i);
      pointers.scan(arguments[i], begin, end);
    }
    return pointers.take();
  };
}

using Bytes = std::pair<size_t, size_t>;

Bytes all_bytes(const Arguments&, size_t) { return {0, SIZE_MAX}; }

Bytes without_tensor_shapes(const Arguments& arguments, size_t index) {
  return {0, is_tensor_info(arguments[index].size()) ? sizeof(Address) : SIZE_MAX};
}

// The output, then a table that starts with one input for each row of the grid.
Bytes concatenated(const Arguments& arguments, size_t index) {
  return {0, sizeof(Address) * (index == 0 ? 1 : index == 1 ? arguments.grid[1] : 0)};
}

// A ReduceOp ends with its input, its outputs and its scratch buffers.
Bytes reduced(const Arguments& arguments, size_t index) {
  constexpr size_t kTailBytes = 72;
  return {std::max(arguments[index].size(), kTailBytes) - kTailBytes, SIZE_MAX};
}

std::optional<Operands> checked_lookup(std::vector<Operand> tensors, const DeviceMemoryMap& memory) {
  for (Operand& tensor : tensors) {
    if (tensor.elements <= 0 || !memory.contains(tensor.address)) return {};
    tensor.access = &tensor == tensors.data() ? Access::kWrite : Access::kRead;
  }
  return Operands{.layout = OperandLayout::kLookup, .tensors = std::move(tensors)};
}

int64_t product(int64_t a, int64_t b) { return a > 0 && b > 0 && a <= (int64_t{1} << 50) / b ? a * b : 0; }

// It moves rows as bytes: (output, table, indices, count, row bytes, table rows, ...).
OperandDecoder gather_decoder(DataType index_type) {
  return [index_type](const Arguments& arguments, const DeviceMemoryMap& memory) -> std::optional<Operands> {
    const int64_t count = arguments[3].read<int32_t>();
    const auto row_bytes = arguments[4].read<int64_t>(), rows = arguments[5].read<int64_t>();
    if (count != arguments.grid[0]) return {};
    return checked_lookup({{arguments[0].read<Address>(), product(count, row_bytes), DataType::kI8},
                           {arguments[1].read<Address>(), product(rows, row_bytes), DataType::kI8},
                           {arguments[2].read<Address>(), count, index_type}},
                          memory);
  };
}

Operand read_tensor_info(const Argument& info, DataType type) {
  if (!is_tensor_info(info.size())) return {};
  const size_t width = info.size() == tensor_info_bytes(4) ? 4 : 8;
  const auto dimensions = info.read<uint32_t>(info.size() - 8);
  int64_t elements = dimensions <= kMostIndexDimensions ? 1 : 0;
  for (size_t i = 0; elements > 0 && i < dimensions; ++i) {
    elements = product(elements, info.read_integer(sizeof(Address) + i * width, width));
  }
  return {info.read<Address>(), elements, type};
}

// The output and the table are each described as one row. The table's rows are the last argument.
OperandDecoder index_select_decoder(DataType type, DataType index_type) {
  return [=](const Arguments& arguments, const DeviceMemoryMap& memory) {
    Operand output = read_tensor_info(arguments[0], type), table = read_tensor_info(arguments[1], type);
    const Operand indices = read_tensor_info(arguments[2], index_type);
    output.elements = product(output.elements, indices.elements);
    table.elements = product(table.elements, arguments[arguments.size() - 1].read<int64_t>());
    return checked_lookup({output, table, indices}, memory);
  };
}

// Where a layout turns out to differ, the addresses alone are still true.
OperandDecoder or_else(OperandDecoder first, OperandDecoder second) {
  return [first = std::move(first), second = std::move(second)](const Arguments& arguments,
                                                                const DeviceMemoryMap& memory) {
    std::optional<Operands> operands = first(arguments, memory);
    return operands ? operands : second(arguments, memory);
  };
}

}  // namespace

OperandDecoder make_operand_decoder(const std::string& kernel_name) {
  const std::string signature = demangle(kernel_name);
  const Template kernel(signature);
  if (OperandDecoder decoder = foreach_decoder(kernel, signature)) return decoder;
  const OperandKernel family = operand_kernel(kernel.name);
  if (family == OperandKernel::kConcatenate) return pointer_decoder(concatenated);
  if (family == OperandKernel::kReduce && contains(signature, "ReduceOp<")) return pointer_decoder(reduced);

  OperandDecoder known = elementwise_decoder(kernel);
  if (family == OperandKernel::kGather) known = gather_decoder(type_named(kernel[1]));
  if (family == OperandKernel::kIndexSelect)
    known = index_select_decoder(type_named(kernel[0]), type_named(kernel[1]));
  OperandDecoder pointers =
      pointer_decoder(contains(signature, "TensorInfo<") ? without_tensor_shapes : all_bytes);
  return known ? or_else(std::move(known), std::move(pointers)) : pointers;
}

}  // namespace fastmon::shim
