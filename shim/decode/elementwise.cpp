// PyTorch's elementwise kernels. Each takes the element count, then a functor; the contiguous ones take the
// array of addresses next, and the strided one has it inside its closure.
#include <algorithm>

#include "shim/decode/operands.h"

namespace fastmon::shim {
namespace {

constexpr size_t kMostOperands = 8;

// The output's, then the inputs'. The last serves for any further input.
using Types = std::vector<DataType>;

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(text, part); });
}

// A name holds a lambda's parameters but not its result, which is the type of its numbers with few
// exceptions.
Types types_of_lambda(std::string_view functor, size_t lambda) {
  Types types{DataType::kUnknown};
  for (const std::string_view input : list_items(functor.substr(functor.find('(', lambda)))) {
    types.push_back(type_named(input));
    if (types[0] == DataType::kUnknown && input != "bool") types[0] = types.back();
  }
  const Template owner(functor);
  const std::string_view function = owner.name;
  if (function.starts_with("converting_copy")) {
    types[0] = type_named(owner[1]);
  } else if (function.starts_with("bfloat16_copy")) {
    types[0] = DataType::kBf16;
  } else if (function.starts_with("float16_copy")) {
    types[0] = DataType::kF16;
  } else if (contains(function, "tofloat32")) {
    types[0] = DataType::kF32;
  } else if (function.starts_with("is") || contains_any(function, {"logical", "signbit", "compare"}) ||
             (contains(function, "_copy") && !function.starts_with("direct_copy"))) {
    types[0] = DataType::kUnknown;
  }
  return types;
}

Types types_of(std::string_view text) {
  if (text.ends_with('}')) {
    const size_t lambda = text.rfind("{lambda(");
    return lambda != std::string_view::npos ? types_of_lambda(text, lambda) : Types{DataType::kUnknown};
  }
  const Template functor(text);
  const DataType first = type_named(functor[0]), second = type_named(functor[1]),
                 result = type_named(functor[2]);
  if (functor.name == "BinaryFunctor") return {result, first, second};
  if (functor.name == "AUnaryFunctor") return {result, second};
  if (functor.name == "BUnaryFunctor") return {result, first};
  if (functor.name.starts_with("Compare")) return {DataType::kI8, first};
  if (functor.name.starts_with("Convert")) return {DataType::kUnknown, first};
  return {first};
}

// c10::ScalarType, which kernels that convert take at run time.
DataType scalar_type(uint8_t code) {
  using enum DataType;
  constexpr DataType kByCode[] = {kI8, kI8, kI16, kI32, kI64, kF16, kF32, kF64};
  constexpr uint8_t kBool = 11, kBFloat16 = 15, kFirstFloat8 = 23, kLastFloat8 = 26;
  if (code < std::size(kByCode)) return kByCode[code];
  if (code >= kFirstFloat8 && code <= kLastFloat8) return kFp8;
  return code == kBool ? kI8 : code == kBFloat16 ? kBf16 : kUnknown;
}

std::optional<Operands> read_operands(const Argument& holder, size_t offset, size_t count, size_t outputs,
                                      int64_t elements, const Types& types, const DeviceMemoryMap& memory) {
  if (elements <= 0 || count == 0 || count > kMostOperands) return {};
  Operands operands{.layout = OperandLayout::kElementwise};
  for (size_t i = 0; i < count; ++i) {
    const auto address = holder.read<Address>(offset + i * sizeof(Address));
    if (!memory.contains(address)) return {};
    operands.tensors.push_back({address, elements, types[std::min(i, types.size() - 1)],
                                i < outputs ? Access::kWrite : Access::kRead});
  }
  return operands;
}

// (count, functor, addresses), then for a converting kernel (offsets, offsets, input types, output type).
OperandDecoder contiguous_decoder(Types types, size_t outputs, bool converts) {
  return [=, types = std::move(types)](const Arguments& arguments, const DeviceMemoryMap& memory) {
    std::optional<Operands> operands = read_operands(arguments[2], 0, arguments[2].size() / sizeof(Address),
                                                     outputs, arguments[0].read<int32_t>(), types, memory);
    for (size_t i = 0; converts && operands && i < operands->tensors.size(); ++i) {
      const Argument codes = arguments[i == 0 ? 6 : 5];
      const size_t at = i == 0 ? 0 : i - 1;
      operands->tensors[i].type =
          at < codes.size() ? scalar_type(codes.read<uint8_t>(at)) : DataType::kUnknown;
    }
    return operands;
  };
}

// The closure starts with an OffsetCalculator: the number of dimensions, 25 dividers of which each starts
// with a size, and 25 strides for each operand. The addresses follow, then the functor.
constexpr size_t kMostDimensions = 25, kDividerBytes = 12;

constexpr size_t addresses_offset(size_t count) {
  return round_up(4 + kMostDimensions * (kDividerBytes + 4 * count), sizeof(Address));
}

bool sizes_multiply_to(const Argument& closure, int64_t elements) {
  const auto dimensions = closure.read<uint32_t>();
  if (dimensions > kMostDimensions) return false;
  int64_t matmul = 1;
  for (size_t i = 0; i < dimensions && matmul <= elements; ++i)
    matmul *= closure.read<uint32_t>(4 + i * kDividerBytes);
  return matmul == elements;
}

// A converting closure ends with the operands' types, which can be found where the functor is known to be
// empty.
OperandDecoder strided_decoder(Types types, bool converting_copy) {
  return [=, types = std::move(types)](const Arguments& arguments, const DeviceMemoryMap& memory) {
    const Argument closure = arguments[1];
    const int64_t elements = arguments[0].read<int32_t>();
    std::optional<Operands> operands;
    if (!sizes_multiply_to(closure, elements)) return operands;
    // Each operand adds more bytes than any functor has, so the size tells their number.
    size_t count = kMostOperands;
    while (count > 0 && addresses_offset(count) + count * sizeof(Address) > closure.size()) --count;
    operands = read_operands(closure, addresses_offset(count), count, 1, elements, types, memory);
    const size_t codes = addresses_offset(count) + count * sizeof(Address) + 1;
    for (size_t i = 0; converting_copy && operands && codes + count <= closure.size() && i < count; ++i) {
      operands->tensors[i].type = scalar_type(closure.read<uint8_t>(codes + i));
    }
    return operands;
  };
}

}  // namespace

OperandDecoder elementwise_decoder(const Template& kernel) {
  const OperandKernel family = operand_kernel(kernel.name);
  if (family == OperandKernel::kVectorizedElementwise)
    return contiguous_decoder(types_of(kernel[1]), 1, false);
  if (family == OperandKernel::kUnrolledElementwise) {
    return contiguous_decoder(types_of(kernel[0]), 1,
                              contains(kernel.arguments.empty() ? "" : kernel.arguments.back(), "WithCast"));
  }
  if (family == OperandKernel::kMultiOutputElementwise) {
    return contiguous_decoder({DataType::kUnknown}, leading_number(kernel[0]), false);
  }
  if (family != OperandKernel::kStridedElementwise) return {};
  const Template launcher(kernel[2]);
  if (launcher.name == "gpu_kernel_impl_nocast") return strided_decoder(types_of(launcher[0]), false);
  if (launcher.name != "gpu_kernel_impl") return {};
  return strided_decoder({DataType::kUnknown}, contains(launcher[0], "direct_copy_kernel"));
}

}  // namespace fastmon::shim
