// Writes the event stream of a made-up job, and keeps the truth about it.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "analyzer/infer/inference.h"

namespace fastmon::test {

inline constexpr const char* kGemmKernel = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn";
inline constexpr const char* kAdamKernel =
    "multi_tensor_apply_kernel<TensorListMetadata<4>, FusedAdamMathFunctor>";
inline constexpr const char* kAllReduceKernel = "ncclDevKernel_AllReduce_Sum_f32_RING_LL";

inline Gemm gemm(int64_t m, int64_t n, int64_t k, bool transpose_a, bool transpose_b, int64_t batch = 1) {
  return {.type = DataType::kBf16,
          .transpose_a = transpose_a,
          .transpose_b = transpose_b,
          .m = m,
          .n = n,
          .k = k,
          .batch = batch};
}

// One stream that runs each launch for kRunNs, as soon as it can.
class Recorder {
 public:
  static constexpr int64_t kCallNs = 1'000, kRunNs = 5'000;

  template <typename Kind>
  void add(Kind what) {
    events.push_back({.time_ns = now_ns, .device = 0, .phase = phase, .what = std::move(what)});
  }

  // Returns the correlation id. A launch with a `graph` is captured, not run.
  uint32_t launch(Launch work, const std::string& kernel = "") {
    work.kernel = kernel.empty() ? 0 : id_of(kernel);
    work.correlation = correlation_ += 3;
    if (work.kind != LaunchKind::kGraph) work.graph = capturing;
    now_ns += kCallNs;
    add(work);
    if (capturing != 0) {
      captured[capturing].push_back(work);
      return work.correlation;
    }
    ++launches;
    const std::vector<Launch> nodes =
        work.kind == LaunchKind::kGraph ? captured[work.graph] : std::vector{work};
    for (const Launch& node : nodes) {
      const int64_t start_ns = std::max(now_ns, gpu_ns);
      gpu_ns = start_ns + kRunNs;
      if (timed) add(GpuTime{work.correlation, node.kind, node.kernel, 0, start_ns, gpu_ns});
    }
    return work.correlation;
  }

  void kernel(const std::string& name) { launch({}, name); }
  void copy(CopyDirection direction, int64_t bytes, Address to = 0) {
    launch({.kind = LaunchKind::kCopy, .direction = direction, .size = bytes, .to = to});
  }
  void replay(uint32_t graph) { launch({.kind = LaunchKind::kGraph, .graph = graph}); }

  template <typename Call>
  void call(Call what, const std::string& kernel = kGemmKernel) {
    what.call = shapes ? ++call_ : 0;
    if (shapes) add(what);
    launch({.call = what.call}, kernel);
  }

  void wait() {
    add(Synchronize{std::max(now_ns, gpu_ns)});
    now_ns = std::max(now_ns, gpu_ns);
  }

  KernelId id_of(const std::string& name) {
    const auto [at, added] = kernels_.try_emplace(name, static_cast<KernelId>(kernels_.size() + 1));
    if (added) events.push_back({.what = KernelName{at->second, name}});
    return at->second;
  }

  void feed(Inference& inference) {
    for (Event& event : std::exchange(events, {})) inference.add(std::move(event));
  }

  RankResult infer(Source source = Source::kShim) {
    Inference inference;
    inference.begin({.source = source});
    feed(inference);
    return inference.finish().at(0);
  }

  std::vector<Event> events;
  std::map<uint32_t, std::vector<Launch>> captured;
  Phase phase = Phase::kUnknown;
  uint32_t capturing = 0;
  bool timed = true, shapes = true;
  int64_t now_ns = 0, gpu_ns = 0, launches = 0;

 private:
  std::map<std::string, KernelId> kernels_;
  uint32_t correlation_ = 0;
  CallId call_ = 0;
};

enum class Optimizer : uint8_t {
  kFused,
  kPlainAdam,
  kPlainSgd,
  kMuon,
  kOnCpu,
  kUnknownKernel,
  kEverySecondStep
};

// A stack of blocks, each with two linear layers, between an embedding and a head.
class Trainer : public Recorder {
 public:
  static constexpr int64_t kWidth = 64, kHidden = 256, kVocabulary = 1000;

  void start_up() {
    for (int weight = 0; weight < weights(); ++weight) copy(CopyDirection::kHostToDevice, 65536);
    for (int weight = 0; weight < weights(); ++weight) kernel("distribution_elementwise_kernel<normal>");
  }

  void forward() {
    if (fetches) copy(CopyDirection::kHostToDevice, 8 * tokens);
    kernel("indexSelectLargeIndex<float>");
    for (int block = 0; block < blocks; ++block) forward_block(block);
    linear(2 * blocks);
    kernel("cunn_SoftMaxForward<float>");
  }

  void backward() {
    phase = backward_thread ? Phase::kBackward : Phase::kUnknown;
    kernel("cunn_SoftMaxBackward<float>");
    gradients(2 * blocks);
    for (int block = blocks - 1; block >= 0; --block) {
      if (block < checkpointed_blocks) forward_block(block);
      gradients(2 * block + 1);
      kernel("vectorized_elementwise_kernel<4, GeluBackward>");
      gradients(2 * block);
      kernel("layer_norm_grad_input_kernel<float>");
    }
    kernel("embedding_backward_feature_kernel<float>");
    phase = Phase::kUnknown;
  }

  void update() {
    if (optimizer == Optimizer::kFused || (optimizer == Optimizer::kEverySecondStep && updates_ % 2 == 1))
      kernel(kAdamKernel);
    for (int weight = 0; weight < weights(); ++weight) {
      if (optimizer == Optimizer::kOnCpu) copy(CopyDirection::kDeviceToHost, 65536);
      if (optimizer == Optimizer::kPlainAdam) kernel("vectorized_elementwise_kernel<4, addcdiv_cuda_kernel>");
      if (optimizer == Optimizer::kPlainSgd)
        kernel("vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>");
      if (optimizer == Optimizer::kUnknownKernel) kernel("k7");
      if (optimizer == Optimizer::kMuon || optimizer == Optimizer::kEverySecondStep) orthogonalize();
    }
    for (int weight = 0; optimizer == Optimizer::kOnCpu && weight < weights(); ++weight)
      kernel("unrolled_elementwise_kernel<direct_copy_kernel_cuda>");
    if (reduces_after_update)
      call(Collective{.kind = CollectiveKind::kAllGather}, "ncclDevKernel_AllGather_RING_LL");
    ++updates_;
  }

  // Runs a step, and notes how many launches it made.
  void step() {
    const int64_t before = launches;
    for (int pass = 0; pass < micro_batches; ++pass) {
      forward();
      backward();
    }
    update();
    step_launches.push_back(launches - before);
  }

  void evaluate(int batches) {
    for (int batch = 0; batch < batches; ++batch) {
      forward();
      copy(CopyDirection::kDeviceToHost, 4);
      wait();
    }
  }

  void save() {
    for (int weight = 0; weight < weights(); ++weight) copy(CopyDirection::kDeviceToHost, 1 << 20);
    wait();
  }

  int64_t forward_flops() const { return 2 * tokens * kWidth * (2 * kHidden * blocks + kVocabulary); }

  int blocks = 3, micro_batches = 1, checkpointed_blocks = 0;
  int64_t tokens = 96;
  Optimizer optimizer = Optimizer::kFused;
  bool fetches = true, backward_thread = true, reduces_after_update = false;
  std::vector<int64_t> step_launches;

 private:
  int weights() const { return 2 * blocks + 1; }

  // Outputs and inputs.
  std::pair<int64_t, int64_t> sizes_of(int weight) const {
    if (weight == 2 * blocks) return {kVocabulary, kWidth};
    return weight % 2 == 0 ? std::pair(kHidden, kWidth) : std::pair(kWidth, kHidden);
  }

  void linear(int weight) {
    const auto [outputs, inputs] = sizes_of(weight);
    Gemm matmul = gemm(outputs, tokens, inputs, true, false);
    matmul.a = 0x100000 * static_cast<Address>(weight + 1);
    call(matmul);
    // Libraries add helpers for some sizes.
    if (tokens % 3 == 1) kernel("splitKreduce_kernel<32, 16>");
  }

  void forward_block(int block) {
    kernel("vectorized_layer_norm_kernel<float>");
    linear(2 * block);
    kernel(tokens % 2 == 0 ? "vectorized_elementwise_kernel<4, Gelu>"
                           : "vectorized_elementwise_kernel<2, Gelu>");
    linear(2 * block + 1);
    kernel("vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>");
  }

  void gradients(int weight) {
    const auto [outputs, inputs] = sizes_of(weight);
    call(gemm(inputs, tokens, outputs, false, false));
    call(gemm(inputs, outputs, tokens, false, true));
  }

  void orthogonalize() {
    kernel("vectorized_elementwise_kernel<4, lerp_scalar_kernel>");
    for (int round = 0; round < 2; ++round) {
      call(gemm(kWidth, kWidth, kHidden, true, false));
      call(gemm(kWidth, kWidth, kWidth, false, false));
      call(gemm(kHidden, kWidth, kWidth, false, false));
    }
    kernel("vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>");
  }

  int updates_ = 0;
};

inline std::vector<int64_t> launches_of(const RankResult& result) {
  std::vector<int64_t> launches;
  launches.reserve(result.steps.size());
  for (const Step& step : result.steps) launches.push_back(step.launches);
  return launches;
}

}  // namespace fastmon::test
