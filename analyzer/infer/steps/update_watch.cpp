#include "analyzer/infer/steps/update_watch.h"

#include <algorithm>

namespace fastmon::steps {
namespace {

// A sample is evidence enough.
constexpr size_t kMostGradients = 1 << 14, kMostWritten = 256;

}  // namespace

void UpdateWatch::add(const TensorMemory& memory, bool backward) {
  if (memory.address == 0 || memory.bytes == INT64_MIN) return;
  if (memory.bytes < 0) weights_.free(memory.address, -memory.bytes);
  if (!counts_frees_) return;
  if (memory.bytes < 0) {
    if (gradients_.erase(memory.address) > 0 && !backward) ++freed_gradients_;
  } else if (backward && gradients_.size() < kMostGradients) {
    gradients_.insert(memory.address);
  }
}

void UpdateWatch::stop_counting_frees() {
  if (std::exchange(counts_frees_, false)) gradients_ = {};
}

void UpdateWatch::begin_backward() {
  for (auto& [token, writer] : writers_) {
    if (writer.witnessed > 0)
      writer.least = writer.least == 0 ? writer.witnessed : std::min(writer.least, writer.witnessed);
    writer.launches = writer.witnessed = 0;
  }
  written_.clear();
  first_weight_written_ = 0;
  set_ = known_set_ = 0;
}

void UpdateWatch::add(Operation& operation) {
  Writer& writer = writers_[operation.token];
  // Some weights may have had no gradient. Accumulating by hand, with the same kernel, makes half as many.
  ++writer.launches;
  operation.writes_weights = writer.least > 0 && 4 * int64_t{writer.launches} >= 3 * int64_t{writer.least};
}

void UpdateWatch::note_write(Operation& operation, bool writes) {
  operation.writes_weights = writes;
  if (!writes) return;
  Writer& writer = writers_[operation.token];
  writer.witnessed = writer.launches;
}

void UpdateWatch::add(Operation& operation, const Operands& operands, bool named) {
  const bool foreach = operands.layout == OperandLayout::kForeach;
  if (!foreach && operands.layout != OperandLayout::kElementwise) return;
  const size_t row = foreach ? std::max<size_t>(operands.lists, 1) : operands.tensors.size();
  bool writes = false;
  for (size_t at = 0; at < operands.tensors.size(); ++at) {
    const Operand& tensor = operands.tensors[at];
    if (tensor.access == Access::kUnknown ? at % row != 0 : tensor.access != Access::kWrite) continue;
    const uint64_t weight = weights_.weight_in(tensor.address, 1);
    writes |= weight != 0;
    if (first_weight_written_ == 0) first_weight_written_ = weight;
    if (!named || written_.size() == kMostWritten) continue;
    if (known_set_ == 0) known_set_ = weights_.set_at(tensor.address);
    written_.push_back(tensor.address);
    weights_.follow(tensor.address);
  }
  note_write(operation, writes);
}

void UpdateWatch::add(Operation& operation, const Launch& copy) {
  // Every copy has its addresses, so none is judged by an earlier one.
  operation.writes_weights = weights_.weight_in(copy.to, copy.size) != 0;
}

uint32_t UpdateWatch::set_of_optimizer(const std::vector<uint32_t>& gradient_shapes) {
  if (set_ == 0) set_ = weights_.weight_set(known_set_, written_, gradient_shapes);
  written_.clear();
  known_set_ = 0;
  return set_;
}

uint32_t UpdateWatch::set_of_writes(uint32_t gradient_shapes) {
  if (first_weight_by_shapes_.size() == kMostGradients) first_weight_by_shapes_.clear();
  uint64_t& weight = first_weight_by_shapes_[gradient_shapes];
  if (first_weight_written_ != 0) weight = first_weight_written_;
  // Apart from the optimizers' numbers, which count up from 1.
  return static_cast<uint32_t>(weight != 0 ? weight : gradient_shapes) | 1U << 31;
}

}  // namespace fastmon::steps
