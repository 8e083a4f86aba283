#include "analyzer/infer/vitals/shortage_split.h"

#include <algorithm>
#include <numeric>

namespace fastmon {

void ShortageSplit::add(const Block& block, std::optional<MemoryCategory> category) {
  blocks_[block.address] = {block.address, block.bytes, category, block.born, 0, false, true};
  if (!category && block.born != Phase::kUnknown) phase_ = Phase::kForward;
}

void ShortageSplit::follow_phase(const Event& event) {
  const auto* launch = event.as<Launch>();
  const auto* operands = event.as<Operands>();
  const bool runs_model = event.as<Gemm>() != nullptr || event.as<Convolution>() != nullptr ||
                          (launch != nullptr && kernels_[launch->kernel].multiplies) ||
                          (operands != nullptr && operands->layout == OperandLayout::kLookup);
  if (event.phase == Phase::kBackward) {
    phase_ = Phase::kOptimizer;
  } else if (runs_model && phase_ != Phase::kForward) {
    phase_ = Phase::kForward;
    ++pass_;
  }
}

void ShortageSplit::touch(Address address, bool fill) {
  if (Held* block = range_holding(blocks_, address)) (fill ? block->filled : block->written) = true;
}

void ShortageSplit::add(const Event& event) {
  constexpr int64_t kLargestBlock = int64_t{1} << 44;
  follow_phase(event);
  if (const auto* tensor = event.as<TensorMemory>()) {
    const Phase born = event.phase == Phase::kBackward ? Phase::kBackward : phase_;
    blocks_.erase(tensor->address);
    if (tensor->bytes > 0 && tensor->bytes < kLargestBlock)
      blocks_[tensor->address] = {tensor->address, tensor->bytes, {}, born, pass_};
  } else if (const auto* launch = event.as<Launch>()) {
    filling_ = kernels_[launch->kernel].name.find("FillFunctor") != std::string::npos;
    if (event.phase != Phase::kBackward) touch(launch->to, launch->kind == LaunchKind::kMemset);
  } else if (const auto* operands = event.as<Operands>()) {
    sees_operands_ = true;
    if (event.phase == Phase::kBackward) return;
    for (const Operand& operand : operands->tensors) touch(operand.address, filling_);
  } else if (const auto* collective = event.as<Collective>()) {
    // A reduce-scatter's result is a shard of the gradients, and a broadcast's may be the weights.
    const bool buffer =
        collective->kind == CollectiveKind::kAllGather || collective->kind == CollectiveKind::kAllReduce;
    if (Held* block = buffer ? range_holding(blocks_, collective->receive) : nullptr) block->received = true;
  }
}

// Weights are loaded or drawn before the first pass. Of those that start as a constant, none is large.
bool ShortageSplit::is_weight(const Held& block) const {
  if (block.category) return block.category == MemoryCategory::kParameters;
  return block.born == Phase::kUnknown && !block.received &&
         (block.written || !sees_operands_ || (block.filled && block.bytes <= kLargestSlack));
}

MemoryCategory ShortageSplit::category_of(const Held& block, const std::set<int64_t>& weight_sizes,
                                          bool has_state) const {
  using enum MemoryCategory;
  if (block.category) return *block.category;
  if (is_weight(block)) return kParameters;
  // A large block may be longer than its tensor.
  const int64_t slack = block.bytes > kLargestSlack ? kLargestSlack : 0;
  const auto near = weight_sizes.lower_bound(block.bytes - slack);
  const bool like_weight = near != weight_sizes.end() && *near <= block.bytes + slack;
  if (block.born == Phase::kBackward && like_weight) return kGradients;
  if (block.received) return kCommunication;
  switch (block.born) {
    case Phase::kForward:
      return block.pass == pass_ ? kActivations : kOther;
    case Phase::kBackward:
      return kTemporaries;
    case Phase::kOptimizer:
      if (!has_state && like_weight && (block.filled || block.pass < pass_)) return kOptimizerState;
      // The next pass makes its inputs before its first product shows that it has begun.
      return block.pass == pass_ ? kTemporaries : block.pass + 1 == pass_ ? kActivations : kOther;
    default:
      return kOther;
  }
}

std::optional<MemorySplit> ShortageSplit::split(int64_t allocated_bytes) const {
  std::set<int64_t> weight_sizes;
  bool has_state = false;
  for (const auto& [address, block] : blocks_) {
    if (is_weight(block)) weight_sizes.insert(block.bytes);
    has_state |= block.category == MemoryCategory::kOptimizerState;
  }
  MemorySplit split{};
  for (const auto& [address, block] : blocks_)
    split[static_cast<size_t>(category_of(block, weight_sizes, has_state))] += block.bytes;
  // Lost records leave bytes that no block accounts for.
  const int64_t unexplained = allocated_bytes - std::accumulate(split.begin(), split.end(), int64_t{0});
  if (unexplained < 0 || unexplained > allocated_bytes / 100) return {};
  split[static_cast<size_t>(MemoryCategory::kOther)] += unexplained;
  return split;
}

}  // namespace fastmon
