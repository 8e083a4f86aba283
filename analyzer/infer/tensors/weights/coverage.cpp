#include "analyzer/infer/tensors/weights/coverage.h"

#include <algorithm>
#include <utility>

#include "analyzer/infer/tensors/weights/dataflow.h"

namespace fastmon {

void Coverage::begin_step(uint64_t first_serial) {
  previous_first_serial_ = std::exchange(first_serial_, first_serial);
  ++step_;
  counts_ = {};
  launches_ = 0;
  met_new_weight_ = false;
}

void Coverage::add(const Event& event, Phase phase, const Dataflow* dataflow) {
  const bool backward = phase == Phase::kBackward;
  if (const auto* launch = event.as<Launch>()) {
    ++launches_;
    if (backward) counts_[kLiveGradients] = gradients_;
    if (phase == Phase::kOptimizer && kernels_[launch->kernel].role == KernelRole::kUpdate)
      ++counts_[kUpdates];
  } else if (const auto* gemm = event.as<Gemm>()) {
    if (backward) counts_[kWeightGradients] += gemm->batch == 1 && gemm->transpose_b ? 1 : 0;
    if (backward || !is_tensor({gemm->m, gemm->k}) || gemm->k == 1) return;
    add_matmul(gemm->a, gemm->batch == 1 ? Layer{gemm->m, gemm->k} : Layer{}, phase, dataflow);
  } else if (const auto* convolution = event.as<Convolution>()) {
    counts_[kWeightGradients] += convolution->pass == ConvolutionPass::kBackwardFilter ? 1 : 0;
    const auto side = [&](size_t index) -> int64_t { return std::max(convolution->filter[index], 1); };
    if (backward || !is_tensor({side(0), side(1), side(2), side(3), side(4)})) return;
    add_matmul(convolution->weights, {side(0), side(1) * side(2) * side(3) * side(4)}, phase, dataflow);
  }
}

// A weight is known by its allocation. One that is cast or gathered for each use is known only by its shape.
void Coverage::add_matmul(Address weight, Layer layer, Phase phase, const Dataflow* dataflow) {
  constexpr size_t kMostLayers = 4096;
  if (phase == Phase::kOptimizer) return;
  Allocation* allocation = range_holding(*live_, weight);
  if (allocation != nullptr && dataflow == nullptr) {
    allocation->multiplied = true;
    // What the step before made may be this one's input.
    const bool lasting =
        allocation->serial < (allocation->born == Phase::kUnknown ? first_serial_ : previous_first_serial_);
    met_new_weight_ |= phase == Phase::kForward && lasting && !allocation->touched;
  }
  if (phase != Phase::kForward || layer.first == 0) return;
  ++counts_[kMatmuls];
  if (dataflow != nullptr) {
    if (layers_.size() < kMostLayers) layers_.insert(layer);
    uncovered_layers_.erase(layer);
    const bool of_activations =
        allocation != nullptr && allocation->serial >= first_serial_ && !dataflow->is_copy(weight);
    if (of_activations && activation_sides_.size() < kMostLayers)
      activation_sides_.insert({layer.first, layer.second});
    return;
  }
  if (layers_.contains(layer) || activation_sides_.contains(layer.first) ||
      activation_sides_.contains(layer.second))
    return;
  met_new_weight_ = true;
  if (uncovered_layers_.size() == kMostLayers) return;
  Sighting& sighting = uncovered_layers_[layer];
  if (std::exchange(sighting.latest_step, step_) != step_) sighting.steps = std::min(sighting.steps + 1, 2);
}

bool Coverage::end_step(bool followed) {
  // Per forward matmul, so that more micro-batches do not look like more training.
  constexpr int64_t kScale = 1024;
  counts_[kWeightGradients] = counts_[kWeightGradients] * kScale / std::max<int64_t>(counts_[kMatmuls], 1);
  bool unusual = met_new_weight_, more_gradients = false;
  for (size_t kind = 0; kind < kCounts; ++kind) {
    // A graph's replay shows no calls, and loss scaling skips some updates.
    const int64_t count = counts_[kind];
    if (count == 0) continue;
    Range& range = ranges_[kind];
    unusual |= count < range.least || count > range.most;
    more_gradients |= count > range.most && (kind == kWeightGradients || kind == kLiveGradients);
    if (followed) range = {std::min(range.least, count), std::max(range.most, count)};
  }
  if (followed && unusual) unusual_steps_ = 0;
  if (followed && more_gradients) steps_training_more_ = 0;
  if (!followed) {
    unusual_steps_ += unusual ? 1 : 0;
    steps_training_more_ += more_gradients ? 1 : 0;
  }
  return unusual;
}

int64_t Coverage::uncovered_elements() const {
  int64_t by_shape = 0, by_allocation = 0;
  for (const auto& [layer, sighting] : uncovered_layers_)
    by_shape += sighting.steps > 1 ? layer.first * layer.second : 0;
  for (const auto& [address, allocation] : *live_) {
    // An averaged copy is a model of its own once it runs, if only in evaluations.
    const bool unknown = !allocation.touched || (allocation.averaged && !allocation.holds_weights);
    if (!allocation.multiplied || !unknown || allocation.serial >= previous_first_serial_) continue;
    by_allocation += allocation.tensor_bytes() /
                     bytes_of(is_floating(allocation.type) ? allocation.type : DataType::kF32, 1);
  }
  return std::max(by_shape, by_allocation);
}

}  // namespace fastmon
