#include "analyzer/infer/steps/pass_shapes.h"

#include <algorithm>
#include <utility>

namespace fastmon::steps {
namespace {

// Batches of varying length would add shapes for ever.
constexpr size_t kMostShapes = 1 << 14;

}  // namespace

void PassShapes::add_forward(const Operation& matmul) {
  if (std::exchange(in_backward_, false)) {
    ++round_;
    unmatched_ = 0;
  }
  if (matmul.shape.family == 0) return;
  if (forward_calls_.size() >= kMostShapes || families_.size() >= kMostShapes) {
    families_.clear();
    forward_calls_.clear();
    weight_sizes_.clear();
  }
  forward_calls_.insert(matmul.shape.call);
  Family& family = families_[matmul.shape.family];
  if (std::exchange(family.forward, round_) != round_) {
    ++unmatched_;
    family.without_gradient = 0;
  }
  ++family.without_gradient;
}

void PassShapes::begin_backward(bool same_gradients) {
  in_backward_ = true;
  if (!same_gradients) gradient_shapes_.clear();
}

void PassShapes::add_backward(const Operation& matmul) {
  const MatmulShape& shape = matmul.shape;
  if (shape.family == 0 || families_.size() >= 2 * kMostShapes) return;
  Family& family = families_[shape.family];
  if (std::exchange(family.backward, round_) != round_ && family.forward == round_) --unmatched_;
  if (!shape.weight_gradient) return;
  --family.without_gradient;
  const auto place = std::ranges::lower_bound(gradient_shapes_, matmul.token);
  if (place != gradient_shapes_.end() && *place == matmul.token) return;
  gradient_shapes_.insert(place, matmul.token);
  weight_sizes_.insert({shape.sizes[0], shape.sizes[1]});
}

bool PassShapes::begins_backward(const MatmulShape& shape) const {
  return shape.weight_gradient && continues_backward(shape);
}

bool PassShapes::continues_backward(const MatmulShape& shape) const {
  // The gradients of attention written as batched matmuls look like its forward pass.
  return families_.contains(shape.family) && (shape.batched || !forward_calls_.contains(shape.call));
}

bool PassShapes::awaits_gradient(const MatmulShape& shape) const {
  const auto family = families_.find(shape.family);
  return family != families_.end() && family->second.forward == round_ && family->second.without_gradient > 0;
}

bool PassShapes::is_trained(const MatmulShape& shape) const {
  const auto family = families_.find(shape.family);
  return family != families_.end() && family->second.backward > 0;
}

bool PassShapes::has_only_weight_sizes(const MatmulShape& shape) const {
  return std::ranges::all_of(shape.sizes, [&](int64_t size) { return weight_sizes_.contains(size); });
}

}  // namespace fastmon::steps
