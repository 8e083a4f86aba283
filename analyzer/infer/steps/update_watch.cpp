#include "analyzer/infer/steps/update_watch.h"

#include <algorithm>
#include <utility>

namespace fastmon {
namespace {

// A sample is evidence enough.
constexpr size_t kMostAddresses = 1 << 14;

}  // namespace

bool UpdateWatch::add(const Event& event, const KernelTable& kernels) {
  if (!watching_) return false;
  if (const auto* block = event.as<TensorMemory>()) add_memory(*block, event.phase == Phase::kBackward);
  if (event.phase == Phase::kBackward) return false;

  if (const auto* gemm = event.as<Gemm>(); gemm != nullptr && gemm->batch == 1) add_weight(gemm->a);
  if (const auto* convolution = event.as<Convolution>()) add_weight(convolution->weights);
  // Without the frees, any address may since have passed to another tensor.
  if (const auto* launch = event.as<Launch>()) {
    casting_ = kernels[launch->kernel].kind == KernelClass::kCopy;
    return frees_seen_ && launch->direction == CopyDirection::kHostToDevice &&
           holds_weight(launch->to, launch->size);
  }
  const auto* operands = event.as<Operands>();
  return operands != nullptr && writes_weight(*operands) && frees_seen_;
}

int64_t UpdateWatch::take_dropped_gradients() {
  const int64_t dropped = std::exchange(dropped_, 0);
  return std::cmp_greater(dropped, gradients_.size()) ? dropped : 0;
}

void UpdateWatch::add_weight(Address address) {
  if (address == 0 || weights_.size() >= kMostAddresses) return;
  const auto cast = casts_.find(address);
  weights_.insert(cast == casts_.end() ? address : cast->second);
}

void UpdateWatch::add_memory(const TensorMemory& block, bool backward) {
  if (block.address == 0) return;
  if (block.bytes > 0) {
    if (backward && gradients_.size() < kMostAddresses) gradients_.insert(block.address);
    return;
  }
  frees_seen_ = true;
  dropped_ += gradients_.erase(block.address) > 0 && !backward;
  casts_.erase(block.address);
  const Address end = block.address - static_cast<Address>(block.bytes);
  for (auto at = weights_.lower_bound(block.address); at != weights_.end() && *at < end;)
    at = weights_.erase(at);
}

bool UpdateWatch::writes_weight(const Operands& operands) {
  const std::vector<Operand>& tensors = operands.tensors;
  if (operands.layout != OperandLayout::kElementwise || tensors.empty()) return false;
  operands_seen_ = true;
  if (casting_ && tensors.size() == 2 && casts_.size() < kMostAddresses)
    casts_[tensors[0].address] = tensors[1].address;
  return holds_weight(tensors[0].address, 1);
}

bool UpdateWatch::holds_weight(Address address, int64_t bytes) const {
  const auto first = weights_.lower_bound(address);
  return address != 0 && first != weights_.end() && std::cmp_less(*first - address, bytes);
}

}  // namespace fastmon
