// Made-up steps for the layouts and the weak evidence that the trainer does not show.
#include <gtest/gtest.h>

#include "analyzer/infer/tensors/weights/carved_count.h"

namespace fastmon {
namespace {

constexpr int64_t kWidth = 512, kTokens = 128, kVocabulary = 4000, kLayers = 3;
constexpr int64_t kTable = kVocabulary * kWidth, kMatrix = kWidth * kWidth;
constexpr int64_t kParameters = kTable + kLayers * kMatrix;
constexpr Address kArena = Address{1} << 40;

// An embedding and square layers, in 2-byte numbers. The activations come first, and the gradients last.
struct Job {
  bool trains = true, weights_second = false, reduces = false, tensor_parallel = false;
  int64_t frozen_layers = 0;
  int64_t unused_after_weights = 0;

  static Address activation(int64_t index) { return kArena + 2 * index * kTokens * kWidth; }
  static Address table() { return activation(20); }
  static Address weight(int64_t layer) { return table() + 2 * (kTable + layer * kMatrix); }
  Address gradient_of(Address weight) const { return weight + 2 * (kParameters + unused_after_weights); }

  void kernel(KernelId id, const std::vector<Address>& pointers) {
    events.push_back({.what = Launch{.kernel = id}});
    Operands operands;
    for (const Address address : pointers) operands.tensors.push_back({address});
    events.push_back({.what = operands});
  }

  void multiply(Gemm gemm) {
    gemm.type = gemm.output_type = DataType::kBf16;
    if (weights_second) {
      std::swap(gemm.a, gemm.b);
      std::swap(gemm.m, gemm.n);
      std::swap(gemm.transpose_a, gemm.transpose_b);
    }
    events.push_back({.what = gemm});
  }

  void all_reduce(Address buffer, int64_t count) {
    events.push_back(
        {.what = Collective{0, CollectiveKind::kAllReduce, DataType::kBf16, 1, -1, count, buffer, buffer}});
  }

  RankModel run() {
    events = {{.what = DeviceMemory{kArena, int64_t{1} << 30}}, {.what = Communicator{1, 7, 0, 2}}};
    kernel(1, {activation(0), table()});
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      multiply({.transpose_a = true,
                .m = kWidth,
                .n = kTokens,
                .k = kWidth,
                .a = weight(layer),
                .b = activation(layer),
                .d = activation(layer + 1)});
      if (tensor_parallel) all_reduce(activation(layer + 1), kTokens * kWidth);
    }
    for (int64_t layer = kLayers - 1; trains && layer >= 0; --layer) {
      multiply({.m = kWidth,
                .n = kTokens,
                .k = kWidth,
                .a = weight(layer),
                .b = activation(11 + layer),
                .d = activation(10 + layer)});
      if (layer < frozen_layers) continue;
      multiply({.transpose_b = true,
                .m = kWidth,
                .n = kWidth,
                .k = kTokens,
                .a = activation(layer),
                .b = activation(11 + layer),
                .d = gradient_of(weight(layer))});
    }
    if (trains) kernel(2, {gradient_of(table()), activation(10)});
    if (reduces) all_reduce(gradient_of(table()), kParameters);

    const KernelTable kernels;
    CarvedCount count(kernels);
    count.add({SegmentKind::kStep, events});
    return count.model().value_or(RankModel{});
  }

  std::vector<Event> events;
};

TEST(Carved, FindsWeightsAsEitherOperand) {
  for (const bool second : {false, true}) {
    const RankModel model = Job{.weights_second = second}.run();
    EXPECT_EQ(model.stage.value, kParameters);
    EXPECT_EQ(model.stage_trainable.value, kParameters);
    EXPECT_EQ(model.stage.certainty, Certainty::kEstimate);
    EXPECT_EQ(model.tokens.value, kTokens);
  }
}

TEST(Carved, CountsFrozenMatricesAsNotTrainable) {
  const RankModel model = Job{.frozen_layers = 1}.run();
  EXPECT_EQ(model.stage.value, kParameters);
  EXPECT_EQ(model.stage_trainable.value, kParameters - kMatrix);
}

TEST(Carved, GivesABoundWhereNothingConfirmsTheEmbedding) {
  const RankModel model = Job{.trains = false}.run();
  EXPECT_EQ(model.stage.value, kLayers * kMatrix);
  EXPECT_EQ(model.stage.certainty, Certainty::kLowerBound);
  EXPECT_EQ(model.stage_trainable.value, 0);
}

TEST(Carved, DoesNotCountUnusedMemoryBesideTheWeights) {
  for (const bool reduces : {false, true}) {
    const RankModel model = Job{.reduces = reduces, .unused_after_weights = 1 << 24}.run();
    EXPECT_EQ(model.stage.value, kParameters);
    EXPECT_EQ(model.stage.certainty, reduces ? Certainty::kEstimate : Certainty::kLowerBound);
  }
}

TEST(Carved, DoesNotTakeRanksThatExchangeActivationsForReplicas) {
  const RankModel model = Job{.tensor_parallel = true}.run();
  EXPECT_EQ(model.local.value, kParameters);
  EXPECT_EQ(model.stage.certainty, Certainty::kLowerBound);
  EXPECT_FALSE(model.sees_layout);
}

}  // namespace
}  // namespace fastmon
