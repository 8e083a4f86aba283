#include "analyzer/infer/tensors/weights/weight_watch.h"

#include <algorithm>

namespace fastmon {
namespace {

// An optimizer may run in every second step only, and loss scaling may skip the first several updates.
constexpr int kUnchangedSteps = 2;
constexpr int kMostStepsFollowed = 24;
constexpr int kStepsToSettle = 2;
constexpr int kStepsOfChange = 3;

}  // namespace

void WeightWatch::begin_step(uint64_t next_serial) {
  tokens_.begin_step();
  forward_matmuls_ = backward_matmuls_ = 0;
  following_ = watching_;
  if (!following_) return;
  if (!dataflow_) dataflow_.emplace(kernels_, live_, exchanges_);
  dataflow_->begin_step(next_serial);
  first_serial_ = next_serial;
  saw_operands_ = false;
}

void WeightWatch::add(const Event& event, uint64_t next_serial) {
  if (const auto* communicator = event.as<Communicator>()) return exchanges_.add(*communicator);
  tokens_.add(event);
  if (event.as<Gemm>() != nullptr || event.as<Convolution>() != nullptr) {
    forward_matmuls_ += event.phase == Phase::kForward ? 1 : 0;
    backward_matmuls_ += event.phase == Phase::kBackward ? 1 : 0;
  }
  if (following_) {
    saw_operands_ = saw_operands_ || event.as<Operands>() != nullptr;
    if (event.phase == Phase::kBackward && !saved_noted_) note_saved_activations();
    dataflow_->add(event, next_serial);
  } else if (watching_) {
    learn_sizes(event);
  }
}

// The work that fills and casts the weights gives away their exact sizes and types.
void WeightWatch::learn_sizes(const Event& event) {
  if (const auto* launch = event.as<Launch>()) {
    kernel_ = launch->kernel;
    if (launch->kind == LaunchKind::kCopy) operation_of(*launch, live_);
  } else if (const auto* operands = event.as<Operands>()) {
    for (size_t i = 0; i < operation_count(*operands); ++i)
      operation_of(*operands, i, kernels_[kernel_], live_);
  }
}

void WeightWatch::allocated(Allocation& allocation) {
  if (following_) dataflow_->allocated(allocation);
}

void WeightWatch::freed(const Allocation& allocation) {
  weights_freed_ = weights_freed_ || (allocation.holds_weights && !watching_);
  if (dataflow_) dataflow_->freed(allocation);
}

void WeightWatch::note_saved_activations() {
  saved_noted_ = true;
  for (const auto& [address, allocation] : live_) {
    if (allocation.serial >= first_serial_ && !allocation.gathered) saved_.push_back(allocation);
  }
}

void WeightWatch::adopt(Census census) {
  // ZeRO-3 shards its weights anew when it saves, and what is left of the evidence shows only the shards.
  if (model_ && model_->shard.size > 1 && census.model.shard.size == 1 &&
      census.model.stage.value < model_->stage.value) {
    for (Figure<int64_t>* figure : {&model_->stage, &model_->stage_trainable})
      figure->weaken(Certainty::kEstimate, "this is of the first steps, whose weights were later replaced");
    ++steps_unchanged_;
    return;
  }
  const auto counts = [](const RankModel& m) { return std::pair(m.stage.value, m.stage_trainable.value); };
  const bool known = census.model.stage.value && census.model.stage_trainable.value;
  steps_unchanged_ = known && model_ && counts(*model_) == counts(census.model) ? steps_unchanged_ + 1 : 0;
  if (!census.model.stage.value) return;

  // A step that only replays graphs shows no lookup.
  if (census.model.tokens.value) {
    tokens_.calibrate(census.first_layer, *census.model.tokens.value);
  } else if (model_) {
    census.model.tokens = model_->tokens;
  }
  model_ = std::move(census.model);
  model_->settled = known && steps_followed_ >= kStepsToSettle;

  // The last whole block, since the first also makes what all of them share.
  const std::vector<uint64_t>& serials = census.block_serials;
  if (serials.size() < 2 || saved_.empty() || serials[0] < first_serial_) return;
  activation_bytes_per_block_ = 0;
  for (const Allocation& allocation : saved_) {
    if (allocation.serial < serials[serials.size() - 2] || allocation.serial >= serials.back()) continue;
    // What outlives the step, such as a library's workspace, is no activation.
    const Allocation* now = range_holding(live_, allocation.address);
    if (now == nullptr || now->serial != allocation.serial) *activation_bytes_per_block_ += allocation.bytes;
  }
}

// Unfreezing weights adds their gradients' matmuls to the backward pass.
void WeightWatch::notice_changes() {
  const double share = forward_matmuls_ > 0
                           ? static_cast<double>(backward_matmuls_) / static_cast<double>(forward_matmuls_)
                           : 0;
  if (watching_ || !model_) {
    counted_backward_share_ = std::max(counted_backward_share_, share);
    return;
  }
  steps_training_more_ = share > counted_backward_share_ * 1.02 ? steps_training_more_ + 1 : 0;
  steps_without_weights_ += weights_freed_ ? 1 : 0;
  if (steps_training_more_ == kStepsOfChange) {
    for (Figure<int64_t>* figure : {&model_->local_trainable, &model_->stage_trainable})
      figure->weaken(Certainty::kLowerBound, "this is of the first steps, and later ones train more");
  }
  if (steps_without_weights_ == kStepsOfChange) {
    for (Figure<int64_t>* figure :
         {&model_->local, &model_->stage, &model_->local_trainable, &model_->stage_trainable})
      figure->weaken(Certainty::kEstimate, "this is of the first steps, whose weights were later replaced");
  }
}

int64_t WeightWatch::end_work() {
  notice_changes();
  const bool followed = std::exchange(following_, false);
  if (followed) {
    ++steps_followed_;
    dataflow_->end_step();
    if (saw_operands_) adopt(take_census(*dataflow_, exchanges_, live_));
    saved_ = {};
    saved_noted_ = activation_bytes_per_block_.has_value();
    if (steps_unchanged_ >= kUnchangedSteps || steps_followed_ >= kMostStepsFollowed || !saw_operands_) {
      watching_ = false;
      dataflow_.reset();
      if (model_) model_->settled = true;
    }
  }
  if (!model_ || !model_->tokens.value) return -1;
  if (const int64_t tokens = tokens_.tokens(); tokens >= 0) return *(model_->tokens.value = tokens);
  // The first layer's matmuls are hidden, as in a kernel for quantised weights.
  if (!followed)
    model_->tokens.weaken(Certainty::kEstimate, "later steps are taken to be as long as the first ones");
  return *model_->tokens.value;
}

}  // namespace fastmon
