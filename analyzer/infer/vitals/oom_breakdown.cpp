#include "analyzer/infer/vitals/oom_breakdown.h"

#include <algorithm>
#include <numeric>

namespace fastmon {

void OomBreakdown::add(const Allocation& block, std::optional<MemoryCategory> category) {
  blocks_[block.address] = {block.address, block.bytes, category, block.born,  0,
                            false,         true,        false,    block.serial};
  serials_ = std::max(serials_, block.serial);
  if (!category && block.born != Phase::kUnknown) phase_ = Phase::kForward;
}

void OomBreakdown::follow_phase(const Event& event) {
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

void OomBreakdown::touch(Address address, bool fill) {
  if (Held* block = range_holding(blocks_, address)) (fill ? block->filled : block->written) = true;
}

void OomBreakdown::trace_sources(const Operands& operands) {
  if (operands.layout == OperandLayout::kForeach) return;
  const Held* largest = nullptr;
  for (const Operand& operand : operands.tensors) {
    const Held* block = range_holding(blocks_, operand.address);
    if (block != nullptr && block->written && (largest == nullptr || block->bytes > largest->bytes))
      largest = block;
  }
  for (const Operand& operand : operands.tensors) {
    Held* block = range_holding(blocks_, operand.address);
    if (block != nullptr && !block->written && largest != nullptr) block->source = largest->address;
  }
}

// The call does not name it. It is the newest block that has been written and is large enough.
OomBreakdown::Held* OomBreakdown::input_of(const Convolution& convolution) {
  double least_bytes = static_cast<double>(bytes_of(convolution.type, 1)) * convolution.filter[1];
  for (const size_t side : {0, 2, 3, 4}) least_bytes *= std::max(convolution.output[side], 1);
  Held* newest = nullptr;
  for (auto& [address, block] : blocks_) {
    const bool fits =
        block.written && address != convolution.weights && static_cast<double>(block.bytes) >= least_bytes;
    if (fits && (newest == nullptr || block.serial > newest->serial)) newest = &block;
  }
  return newest;
}

// What it is a copy of, as under autocast or after a norm.
OomBreakdown::Held* OomBreakdown::original_of(Held* block) {
  Held* source = block != nullptr ? range_holding(blocks_, block->source) : nullptr;
  while (source != nullptr && source->serial < block->serial) {
    block = source;
    source = range_holding(blocks_, block->source);
  }
  return block;
}

// The first batch is made after the weights, but before the first matmul shows that start-up is over.
void OomBreakdown::add_matmul(Address weight, Address bias, Held* data) {
  if (pass_ != 1 || phase_ != Phase::kForward) return;
  // Gathered weights are made after the batch, and the shards before it.
  Held* factor = gathers_ ? nullptr : original_of(range_holding(blocks_, weight));
  for (Held* block : {factor, original_of(range_holding(blocks_, bias))}) {
    if (block != nullptr && !gathers_) block->factor = true;
  }
  Held* batch = batch_serial_ ? nullptr : original_of(data);
  if (batch == nullptr || batch == factor || batch->born != Phase::kUnknown || batch->category) return;
  const bool data_set = factor != nullptr && batch->serial < factor->serial;  // Loaded before the model.
  if (data_set) batch->category = MemoryCategory::kOther;
  batch_serial_ = data_set ? serials_ : batch->serial;
}

bool OomBreakdown::is_batch(const Held& block) const {
  return block.born == Phase::kUnknown && block.written && !block.factor &&
         block.serial >= batch_serial_.value_or(UINT64_MAX);
}

void OomBreakdown::add(const Event& event) {
  constexpr int64_t kLargestAllocation = int64_t{1} << 44;
  follow_phase(event);
  if (const auto* tensor = event.as<TensorMemory>()) {
    const Phase born = event.phase == Phase::kBackward ? Phase::kBackward : phase_;
    blocks_.erase(tensor->address);
    if (tensor->bytes > 0 && tensor->bytes < kLargestAllocation)
      blocks_[tensor->address] = {tensor->address, tensor->bytes, {},    born,      pass_,
                                  false,           false,         false, ++serials_};
  } else if (const auto* launch = event.as<Launch>()) {
    filling_ = kernels_[launch->kernel].has(KernelTrait::kFills);
    if (event.phase != Phase::kBackward) touch(launch->to, launch->kind == LaunchKind::kMemset);
  } else if (const auto* operands = event.as<Operands>()) {
    sees_operands_ = true;
    if (event.phase == Phase::kBackward) return;
    if (phase_ == Phase::kUnknown) trace_sources(*operands);
    for (const Operand& operand : operands->tensors) touch(operand.address, filling_);
    if (operands->layout == OperandLayout::kLookup && operands->tensors.size() == 3)
      add_matmul(operands->tensors[1].address, 0, range_holding(blocks_, operands->tensors[2].address));
  } else if (const auto* gemm = event.as<Gemm>()) {
    add_matmul(gemm->a, gemm->bias, range_holding(blocks_, gemm->b));
  } else if (const auto* convolution = event.as<Convolution>()) {
    add_matmul(convolution->weights, 0, batch_serial_ ? nullptr : input_of(*convolution));
  } else if (const auto* collective = event.as<Collective>()) {
    // DDP gathers a count of parameters, as an integer.
    gathers_ |= collective->kind == CollectiveKind::kAllGather && is_floating(collective->type);
    // A reduce-scatter's result is a shard of the gradients, and a broadcast's may be the weights.
    const bool buffer =
        collective->kind == CollectiveKind::kAllGather || collective->kind == CollectiveKind::kAllReduce;
    if (Held* block = buffer ? range_holding(blocks_, collective->receive) : nullptr) block->received = true;
  }
}

// Weights are loaded or drawn before the first pass. Of those that start as a constant, none is large.
bool OomBreakdown::is_weight(const Held& block) const {
  if (block.category) return block.category == MemoryCategory::kParameters;
  return block.born == Phase::kUnknown && !block.received && !is_batch(block) &&
         (block.written || !sees_operands_ || (block.filled && block.bytes <= kLargestSlack));
}

MemoryCategory OomBreakdown::category_of(const Held& block, const Weights& weights) const {
  using enum MemoryCategory;
  if (block.category) return *block.category;
  if (is_weight(block)) return kParameters;
  if (is_batch(block)) return pass_ == 1 ? kActivations : kOther;
  // A large block may be longer than its tensor.
  const int64_t slack = block.bytes > kLargestSlack ? kLargestSlack : 0;
  const auto near = weights.sizes.lower_bound(block.bytes - slack);
  const bool like_weight = near != weights.sizes.end() && *near <= block.bytes + slack;
  if (block.born == Phase::kBackward && like_weight) return kGradients;
  if (block.received) return kCommunication;
  switch (block.born) {
    case Phase::kForward:
      return block.pass == pass_ ? kActivations : kOther;
    case Phase::kBackward:
      return kTemporaries;
    case Phase::kOptimizer:
      if (!weights.have_state && like_weight && (block.filled || block.pass < pass_)) return kOptimizerState;
      // The next pass makes its inputs before its first matmul shows that it has begun.
      return block.pass == pass_ ? kTemporaries : block.pass + 1 == pass_ ? kActivations : kOther;
    default:
      // DDP's first bucket has room for all the gradients.
      return std::abs(block.bytes - weights.bytes) <= slack + weights.bytes / 50 ? kCommunication : kOther;
  }
}

std::optional<MemorySplit> OomBreakdown::split(int64_t allocated_bytes) const {
  Weights weights;
  for (const auto& [address, block] : blocks_) {
    weights.have_state |= block.category == MemoryCategory::kOptimizerState;
    if (!is_weight(block)) continue;
    weights.sizes.insert(block.bytes);
    weights.bytes += block.bytes;
  }
  MemorySplit split{};
  for (const auto& [address, block] : blocks_)
    split[static_cast<size_t>(category_of(block, weights))] += block.bytes;
  // Lost records leave bytes that no block accounts for.
  const int64_t unexplained = allocated_bytes - std::accumulate(split.begin(), split.end(), int64_t{0});
  if (unexplained < 0 || unexplained > allocated_bytes / 100) return {};
  split[static_cast<size_t>(MemoryCategory::kOther)] += unexplained;
  return split;
}

}  // namespace fastmon
