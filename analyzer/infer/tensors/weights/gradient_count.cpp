#include "analyzer/infer/tensors/weights/gradient_count.h"

#include <algorithm>

#include "analyzer/infer/tensors/weights/structure.h"

namespace fastmon {
namespace {

constexpr int64_t kLargestReducedMetric = 1024;  // Elements. Losses and counters are reduced in any phase.
constexpr int64_t kLargestGradient = int64_t{1} << 40;

WeightShape shape_of(const Gradient& gradient) {
  WeightShape shape{.type = gradient.type, .trainable = true, .rows = 1};
  for (size_t i = 0; i < gradient.shape.size(); ++i) {
    const int64_t size = gradient.shape[i];
    if (size <= 0 || size > kLargestGradient / shape.elements()) return {};
    (i == 0 ? shape.rows : shape.columns) *= size;
  }
  if (gradient.shape.size() == 2) shape.role = WeightRole::kMatrix;
  if (gradient.shape.size() > 3) shape.role = WeightRole::kFilter;
  return shape;
}

}  // namespace

void GradientCount::add(const Segment& segment) {
  partial_ = segment.kind != SegmentKind::kStep || segment.partial;
  for (const Event& event : segment.events) add(event);
  if (segment.unfinished) return;
  end_pass();
  saw_whole_step_ = saw_whole_step_ || !partial_;
}

void GradientCount::add(const Event& event) {
  if (const auto* gradient = event.as<Gradient>()) {
    const WeightShape shape = shape_of(*gradient);
    pass_.shapeless = pass_.shapeless || shape.rows == 0 || shape.type == DataType::kUnknown;
    pass_.gradients.push_back(shape);
    pass_.elements += shape.elements();
  } else if (const auto* collective = event.as<Collective>()) {
    add(*collective, event.phase);
  } else if (const auto* launch = event.as<Launch>()) {
    const KernelInfo& kernel = kernels_[launch->kernel];
    // A step's next micro-batch gives every weight its gradient again.
    if (event.phase == Phase::kForward && kernel.multiplies && in_backward_) end_pass();
    in_backward_ = in_backward_ || event.phase == Phase::kBackward;
    if (kernel.name.empty()) return;
    if (launch->kernel >= kernels_seen_.size()) kernels_seen_.resize(launch->kernel + 1);
    if (!kernels_seen_[launch->kernel]) {
      fused_tables_ = fused_tables_ || kernel.has(KernelTrait::kFusedEmbedding);
    }
    kernels_seen_[launch->kernel] = true;
  }
}

void GradientCount::add(const Collective& collective, Phase phase) {
  using enum CollectiveKind;
  if (collective.count >= 0 && collective.count <= kLargestReducedMetric && phase != Phase::kBackward) return;
  if (phase == Phase::kBackward && collective.kind == kAllReduce && collective.count > 0) {
    pass_.reduced_elements += std::min(collective.count, kLargestGradient);
    pass_.reduced_bytes += bytes_of(collective.type, std::min(collective.count, kLargestGradient));
  } else if (phase == Phase::kForward && collective.kind == kAllGather) {
    shards_weights_ = true;
  } else if (phase == Phase::kForward && collective.kind != kBroadcast && collective.kind != kUnknown) {
    splits_model_ = true;
    passes_activations_ = passes_activations_ || collective.kind == kReceive;
  }
}

void GradientCount::end_pass() {
  if (pass_.shapeless) pass_.elements = 0;
  if (!partial_ && pass_.elements > 0) {
    passes_differ_ = passes_differ_ || (whole_pass_elements_ > 0 && whole_pass_elements_ != pass_.elements);
    whole_pass_elements_ = pass_.elements;
  }
  if (std::pair(pass_.elements, pass_.reduced_elements) >
      std::pair(largest_.elements, largest_.reduced_elements)) {
    largest_ = std::move(pass_);
  }
  pass_ = {};
  in_backward_ = false;
}

RankModel GradientCount::result() const {
  RankModel model;
  StageModel stage;
  if (largest_.elements > 0) {
    model.method = "the gradients of one backward pass";
    stage.trainable = largest_.elements;
    for (const WeightShape& shape : largest_.gradients) stage.bytes += bytes_of(shape.type, shape.elements());
    stage.structure = group_weights(std::vector(largest_.gradients.rbegin(), largest_.gradients.rend()));
  } else if (largest_.reduced_elements > 0 && !splits_model_ && !shards_weights_) {
    model.method = "the gradients that one backward pass all-reduces";
    stage.trainable = largest_.reduced_elements;
    stage.bytes = largest_.reduced_bytes;
  } else {
    const char* reason = "the trace shows neither the weights nor the sizes of their gradients";
    model.local.reason = model.local_trainable.reason = model.stage.reason = model.stage_trainable.reason =
        reason;
    return model;
  }
  stage.parameters = stage.trainable;

  Figure<int64_t> trainable{stage.trainable};
  const auto at_least = [&](bool applies, const char* reason) {
    if (applies) trainable.weaken(Certainty::kLowerBound, reason);
  };
  at_least(!saw_whole_step_, "the trace holds no whole step");
  at_least(fused_tables_, "embedding tables with a fused optimizer get no gradient that can be counted");
  at_least(passes_differ_, "the backward passes differ, and this is the largest");
  if (passes_activations_)
    trainable.weaken(Certainty::kEstimate, "a pipeline stage's input gets a gradient too");
  model.local_trainable = trainable;
  at_least(splits_model_ && !fused_tables_,
           "the ranks exchange activations, so others may hold other weights");
  model.stage_trainable = trainable;

  const char* frozen = "frozen weights do not show in this kind of trace";
  model.local = model.local_trainable;
  model.local.weaken(Certainty::kLowerBound, frozen);
  model.stage = model.stage_trainable;
  model.stage.weaken(Certainty::kLowerBound, frozen);
  if (shards_weights_ && !fused_tables_) {
    model.local =
        model.local_trainable = {.reason = "gradients have the sizes of gathered weights, not of shards"};
  }
  model.tokens.reason = "this kind of trace does not show the tokens";
  model.models.push_back(std::move(stage));
  return model;
}

}  // namespace fastmon
