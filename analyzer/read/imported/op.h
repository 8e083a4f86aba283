// What a PyTorch op means, from its name and recorded inputs. torch.profiler and NVTX ranges name ops alike.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "fastmon/events.h"

namespace fastmon {

inline bool holds(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

using Sizes = std::vector<int64_t>;

// Each list has an entry per argument, or none where the profiler did not record it.
struct OpInputs {
  std::vector<Sizes> shapes, strides;
  std::vector<std::string_view> types, values;

  const Sizes& shape(size_t argument) const;
  DataType type(size_t argument) const;
  std::string_view value(size_t argument) const { return argument < values.size() ? values[argument] : ""; }
};

struct ConvolutionOp {
  Convolution shape;  // With the pass that gives the output, or else the gradient of the data.
  bool backward = false;
  bool data = false, filter = false;  // The gradients asked for; neither where that is not recorded.
  bool output_known = true;           // False: the strides are not recorded, so at most N and C are right.
  bool output_inferred = false;       // From the op that consumed it.
};

struct CollectiveOp {
  Collective collective;
  bool label_only = false;  // An "nccl:" range, which says less than a record_param_comms around it.
};

// A node of autograd's graph.
struct BackwardOp {
  bool of_matmul = false;  // PyTorch's own derivative of a matrix product.
  bool of_checkpoint = false;
};

// Reentrant checkpointing makes leaves of its inputs, so they get gradients as parameters do.
struct CheckpointOp {
  std::vector<Sizes> inputs;
};

using Op = std::variant<std::monostate, Gemm, ConvolutionOp, Attention, CollectiveOp, BackwardOp,
                        CheckpointOp, Annotation, Gradient, Synchronize>;

// False for the many ops whose inputs need not be parsed, as they mean nothing here.
bool op_matters(std::string_view name);

// std::monostate if it means nothing, or if the inputs that it needs are missing.
Op decode_op(std::string_view name, const OpInputs& inputs);

CollectiveKind collective_kind(std::string_view name);

// From "c10::BFloat16", "float", "Long" and the like.
DataType torch_data_type(std::string_view name);

// From "[[2, 3], [], [4]]". A list of tensors gives an empty shape.
std::vector<Sizes> parse_shapes(std::string_view text);

// The integers in "[2, 3]".
Sizes parse_integers(std::string_view text);

// Nothing if a size is negative or the product is absurd.
std::optional<int64_t> count_elements(const Sizes& shape);

}  // namespace fastmon
