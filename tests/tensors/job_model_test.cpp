#include "analyzer/infer/job/job_model.h"

#include <gtest/gtest.h>

#include <random>

#include "analyzer/infer/format/share_file.h"
#include "analyzer/infer/tensors/weights/structure.h"

namespace fastmon {
namespace {

RankModel holding(int64_t local, int64_t stage) {
  return {.local = {local},
          .local_trainable = {local},
          .stage = {stage},
          .stage_trainable = {stage},
          .models = {{stage, stage, stage * 2}},
          .sees_layout = true,
          .reduces_gradients = true,
          .tokens = {100}};
}

JobModel merge(const std::vector<RankModel>& models, int world_size) {
  std::vector<RankShare> shares;
  shares.reserve(models.size());
  for (const RankModel& model : models) shares.push_back({static_cast<int>(shares.size()), &model});
  return merge_model(shares, world_size);
}

// Two stages of 700 and 500 parameters, of which 200 are one tied weight.
std::vector<RankModel> pipeline(uint64_t hash) {
  std::vector<RankModel> stages{holding(700, 700), holding(500, 500)};
  for (int32_t stage = 0; stage < 2; ++stage) {
    stages[stage].links = {{{hash, stage, 2}, 1 - stage, stage == 0}};
    stages[stage].shared = {{{hash + 100, stage, 2}, 200, 400}};
  }
  return stages;
}

TEST(JobModel, UnevenShardsAddUpExactly) {
  std::vector<RankModel> shards{holding(4, 12), holding(4, 12), holding(2, 6)};
  for (int32_t rank = 0; rank < 3; ++rank) shards[rank].shard = {7, rank, 3};
  const JobModel job = merge(shards, 3);
  EXPECT_EQ(job.size.parameters.value, 10);
  EXPECT_TRUE(job.size.parameters.exact());
  EXPECT_EQ(job.tokens_per_step.value, 300);

  shards.pop_back();
  EXPECT_EQ(merge(shards, 3).size.parameters.certainty, Certainty::kEstimate);
}

TEST(JobModel, AWeightTiedAcrossStagesCountsOnce) {
  std::vector<RankModel> ranks = pipeline(1);
  for (const RankModel& stage : pipeline(2)) ranks.push_back(stage);
  const JobModel job = merge(ranks, 4);
  EXPECT_EQ(job.size.parameters.value, 1000);
  EXPECT_EQ(job.bytes, 2000);
  EXPECT_EQ(job.sum_over_ranks, 2400);
  EXPECT_EQ(job.parallelism.name, "DP 2 × PP 2");
  EXPECT_EQ(job.places[3].name, "dp 1 pp 1");
  EXPECT_EQ(job.tokens_per_step.value, 200);
}

TEST(JobModel, AMissingStageLeavesALowerBound) {
  const JobModel job = merge({pipeline(1)[0]}, 2);
  EXPECT_EQ(job.size.parameters.value, 700);
  EXPECT_EQ(job.size.parameters.certainty, Certainty::kLowerBound);
  EXPECT_FALSE(job.parallelism.pipeline);
  EXPECT_FALSE(job.tokens_per_step.value);
}

TEST(JobModel, OneReplicaIsEnough) {
  const JobModel job = merge({holding(50, 50)}, 8);
  EXPECT_EQ(job.size.parameters.value, 50);
  EXPECT_TRUE(job.size.parameters.exact());
}

TEST(JobModel, WarnsWhenReplicasDiffer) {
  const JobModel job = merge({holding(50, 50), holding(60, 60)}, 2);
  ASSERT_EQ(job.notices.size(), 1U);
  EXPECT_EQ(job.notices[0].code, "replicas_differ");
  EXPECT_FALSE(job.size.parameters.exact());
}

TEST(JobModel, RanksThatSumNoGradientsAreNotSurelyReplicas) {
  RankModel alone = holding(50, 50);
  alone.reduces_gradients = false;
  EXPECT_EQ(merge({alone, alone}, 2).size.parameters.certainty, Certainty::kEstimate);
}

TEST(ShareFile, KeepsWhatTheMergeNeedsAndRefusesACutOffFile) {
  std::vector<RankModel> decoded;
  for (const RankModel& stage : pipeline(UINT64_MAX - 100)) {
    const std::string text = encode_share(stage);
    decoded.push_back(decode_share(text).value());
    EXPECT_FALSE(decode_share(text.substr(0, text.size() / 2)));
  }
  EXPECT_EQ(merge(decoded, 2).size.parameters.value, 1000);
}

TEST(Structure, FindsTheBlockAndLosesNoWeight) {
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    const auto length = static_cast<int64_t>(2 + random() % 9),
               repeat = static_cast<int64_t>(2 + random() % 30);
    std::vector<WeightShape> weights{{.role = WeightRole::kEmbedding, .rows = 999}};
    for (int64_t i = 0; i < length * repeat; ++i) weights.push_back({.rows = 1 + i % length});
    weights.push_back({.role = WeightRole::kHead, .rows = 999});

    const std::vector<WeightGroup> groups = group_weights(weights);
    ASSERT_EQ(groups.size(), 3U);
    EXPECT_EQ(groups[1].repeat, repeat);
    std::vector<WeightShape> again;
    append_weights(groups, again);
    EXPECT_EQ(again, weights);
  }
}

}  // namespace
}  // namespace fastmon
