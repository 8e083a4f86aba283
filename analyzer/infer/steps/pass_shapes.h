// Compares the matmuls of forward and backward passes by their shapes.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "analyzer/infer/steps/operation.h"

namespace fastmon::steps {

class PassShapes {
 public:
  void add_forward(const Operation& matmul);
  void begin_backward(bool same_gradients);
  void add_backward(const Operation& matmul);

  // For a job with no backward thread: whether this matmul begins a backward pass, or goes on with one.
  bool begins_backward(const MatmulShape& shape) const;
  bool continues_backward(const MatmulShape& shape) const;

  // Whether the latest forward pass had more matmuls of its sizes than have had their weight gradient.
  bool awaits_gradient(const MatmulShape& shape) const;

  // Whether a backward pass has had a matmul of its sizes, which makes it a model's and not an optimizer's.
  bool is_trained(const MatmulShape& shape) const;

  // Whether each of its sizes is one of a trained weight, as in Muon and Shampoo. A model's has the batch.
  bool has_only_weight_sizes(const MatmulShape& shape) const;

  // Whether the latest backward pass skipped a layer of the forward pass before it.
  bool skipped_layers() const { return unmatched_ > 0; }

  // The distinct shapes of the latest backward pass's weight gradients, sorted.
  const std::vector<uint32_t>& gradient_shapes() const { return gradient_shapes_; }

 private:
  // The last round in which each kind of pass had the family. A round ends with a backward pass.
  struct Family {
    int64_t forward = 0, backward = 0;
    int64_t without_gradient = 0;  // Of its forward calls in the latest of those rounds.
  };

  std::unordered_map<uint32_t, Family> families_;
  std::unordered_set<uint32_t> forward_calls_;
  std::unordered_set<int64_t> weight_sizes_;
  std::vector<uint32_t> gradient_shapes_;
  int64_t round_ = 1, unmatched_ = 0;
  bool in_backward_ = false;
};

}  // namespace fastmon::steps
