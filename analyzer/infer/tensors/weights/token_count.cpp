#include "analyzer/infer/tensors/weights/token_count.h"

#include "analyzer/infer/tensors/weights/operation.h"

namespace fastmon {
namespace {

constexpr size_t kMostCountedGraphs = 4096;

}  // namespace

void TokenCount::begin_step() {
  called_.clear();
  ran_.clear();
  matmul_.reset();
}

void TokenCount::add(const Event& event) {
  if (const auto* gemm = event.as<Gemm>()) {
    // Where launches are not seen, a call is taken to have run.
    if (std::exchange(call_, gemm->call) != gemm->call && matmul_) {
      ran_[matmul_->first] += matmul_->second;
      matmul_.reset();
    }
    const Layer layer{gemm->m, gemm->k};
    const bool forward = event.phase == Phase::kForward || event.phase == Phase::kUnknown;
    if (!forward || !is_tensor({gemm->n})) return;
    called_[layer] += gemm->n;
    matmul_ = {layer, gemm->n};
  } else if (const auto* launch = event.as<Launch>()) {
    if (const auto graph = graphs_.find(launch->graph);
        launch->kind == LaunchKind::kGraph && graph != graphs_.end()) {
      for (const auto& [layer, rows] : graph->second) ran_[layer] += rows;
    }
    if (const auto matmul = std::exchange(matmul_, std::nullopt)) {
      (launch->graph != 0 ? graphs_[launch->graph] : ran_)[matmul->first] += matmul->second;
      if (graphs_.size() > kMostCountedGraphs) graphs_.erase(graphs_.begin());
    }
  }
}

void TokenCount::calibrate(Layer first_layer, int64_t tokens) {
  first_layer_ = first_layer;
  counted_tokens_ = tokens;
  counted_rows_ = called_[first_layer];
}

int64_t TokenCount::tokens() const {
  const auto rows = ran_.find(first_layer_);
  if (counted_rows_ == 0 || rows == ran_.end()) return -1;
  return static_cast<int64_t>(static_cast<__int128>(counted_tokens_) * rows->second / counted_rows_);
}

}  // namespace fastmon
