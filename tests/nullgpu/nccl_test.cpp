// NCCL, with one thread driving several devices. test_pytorch.py has ranks in separate processes.
#include <nccl.h>
#include <unistd.h>

#include <array>
#include <functional>

#include "tests/nullgpu/fixtures.h"

namespace nullgpu_test {
namespace {

constexpr int kRanks = 3;
using Values = std::vector<float>;

class Nccl : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(ncclCommInitAll(comms_.data(), kRanks, nullptr));
    for (int rank = kRanks - 1; rank >= 0; --rank) {
      cudaSetDevice(rank);
      const auto first = static_cast<float>(10 * rank);
      inputs_[rank] = upload<float>({first, first + 1, first + 2});
      outputs_[rank] = upload(Values(kRanks));
      streams_[rank] = new_stream();
    }
  }

  void TearDown() override {
    for (ncclComm_t comm : comms_) ASSERT_OK(ncclCommAbort(comm));
    for (cudaStream_t stream : streams_) ASSERT_OK(cudaStreamSynchronize(stream));
  }

  // Returns every rank's output.
  std::vector<Values> run(const std::function<ncclResult_t(int rank)>& call) {
    ncclGroupStart();
    for (int rank = 0; rank < kRanks; ++rank) EXPECT_EQ(call(rank), ncclSuccess);
    EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
    std::vector<Values> outputs;
    for (int rank = 0; rank < kRanks; ++rank) {
      cudaStreamSynchronize(streams_[rank]);
      outputs.push_back(download(outputs_[rank], kRanks));
      cudaMemset(outputs_[rank], 0, kRanks * sizeof(float));
    }
    return outputs;
  }

  ncclResult_t all_reduce(int rank, ncclRedOp_t reduction = ncclSum, size_t count = kRanks) {
    return ncclAllReduce(inputs_[rank], outputs_[rank], count, ncclFloat, reduction, comms_[rank],
                         streams_[rank]);
  }

  // Calls a function that takes (send, receive, count, type, ..., comm, stream) for one float.
  template <class Function, class... Extra>
  std::vector<Values> run_for_one(Function* function, Extra... extra) {
    return run([&](int rank) {
      return function(inputs_[rank], outputs_[rank], 1, ncclFloat, extra..., comms_[rank], streams_[rank]);
    });
  }

  std::array<ncclComm_t, kRanks> comms_{};
  std::array<cudaStream_t, kRanks> streams_{};
  std::array<float*, kRanks> inputs_{};
  std::array<float*, kRanks> outputs_{};
};

TEST_F(Nccl, CollectivesMoveAndReduceTheirData) {
  using Outputs = std::vector<Values>;
  const Values none{0, 0, 0};
  EXPECT_EQ(run([&](int rank) { return all_reduce(rank); }), Outputs(kRanks, {30, 33, 36}));
  EXPECT_EQ(run([&](int rank) { return all_reduce(rank, ncclAvg); }), Outputs(kRanks, {10, 11, 12}));
  EXPECT_EQ(run([&](int rank) { return all_reduce(rank, ncclProd); }), Outputs(kRanks, {0, 231, 528}));
  EXPECT_EQ(run_for_one(ncclAllGather), Outputs(kRanks, {0, 10, 20}));
  EXPECT_EQ(run_for_one(ncclBroadcast, 2), Outputs(kRanks, {20, 0, 0}));
  EXPECT_EQ(run_for_one(ncclReduce, ncclMax, 1), (Outputs{none, {20, 0, 0}, none}));
  EXPECT_EQ(run_for_one(ncclReduceScatter, ncclSum), (Outputs{{30, 0, 0}, {33, 0, 0}, {36, 0, 0}}));
  EXPECT_EQ(run_for_one(ncclAlltoAll), (Outputs{{0, 10, 20}, {1, 11, 21}, {2, 12, 22}}));
  EXPECT_EQ(run_for_one(ncclGather, 1), (Outputs{none, {0, 10, 20}, none}));
  EXPECT_EQ(run_for_one(ncclScatter, 1), (Outputs{{10, 0, 0}, {11, 0, 0}, {12, 0, 0}}));
}

TEST_F(Nccl, AGroupOfTransfersKeepsItsOrderAndIsOneKernel) {
  KernelRecords records;
  const auto outputs = run([&](int rank) {
    for (const int index : {2, 0})
      ncclSend(inputs_[rank] + index, 1, ncclFloat, (rank + 1) % kRanks, comms_[rank], streams_[rank]);
    for (const int index : {0, 1})
      ncclRecv(outputs_[rank] + index, 1, ncclFloat, (rank + 2) % kRanks, comms_[rank], streams_[rank]);
    return ncclSuccess;
  });
  EXPECT_EQ(outputs, (std::vector<Values>{{22, 20, 0}, {2, 0, 0}, {12, 10, 0}}));
  EXPECT_EQ(records.finished().size(), size_t{kRanks});
}

TEST_F(Nccl, AnAbsentRankStallsItsPeersStreamsButNotTheirCallers) {
  KernelRecords records;
  ASSERT_OK(all_reduce(0));
  ASSERT_OK(all_reduce(1));
  usleep(5000);
  EXPECT_EQ(cudaStreamQuery(streams_[0]), cudaErrorNotReady);
  ASSERT_OK(all_reduce(2));
  for (cudaStream_t stream : streams_) ASSERT_OK(cudaStreamSynchronize(stream));
  const auto kernels = records.finished();
  ASSERT_EQ(kernels.size(), 3U);
  EXPECT_EQ(+kernels[0].end, +kernels[2].end);
  EXPECT_GT(seconds_of(kernels[0]), seconds_of(kernels[2]) + 0.004);
  EXPECT_NE(std::string(kernels[0].name).find("ncclDevKernel_AllReduce_Sum_f32_RING_LL"), std::string::npos);
}

TEST_F(Nccl, RanksThatDisagreeHangUntilTheyAreAborted) {
  for (int rank = 0; rank < kRanks; ++rank) ASSERT_OK(all_reduce(rank, ncclSum, rank == 1 ? 2 : 3));
  usleep(5000);
  for (cudaStream_t stream : streams_) EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
}

TEST_F(Nccl, SplitOrdersByKeyAndOneRankNeedsNoKernel) {
  std::array<ncclComm_t, kRanks> parts{};
  run([&](int rank) {
    return ncclCommSplit(comms_[rank], rank == 1 ? NCCL_SPLIT_NOCOLOR : 0, -rank, &parts[rank], nullptr);
  });
  int new_rank = -1;
  EXPECT_EQ(parts[1], nullptr);
  ASSERT_OK(ncclCommUserRank(parts[0], &new_rank));
  EXPECT_EQ(new_rank, 1);

  KernelRecords records;
  run([&](int rank) { return ncclCommSplit(comms_[rank], rank, 0, &parts[rank], nullptr); });
  std::swap(parts, comms_);
  EXPECT_EQ(run([&](int rank) { return all_reduce(rank); }).back(), (Values{20, 21, 22}));
  EXPECT_TRUE(records.finished().empty());
}

TEST_F(Nccl, ANonBlockingCommunicatorIsInProgressUntilItsPeerJoins) {
  ncclUniqueId id;
  ASSERT_OK(ncclGetUniqueId(&id));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  std::array<ncclComm_t, 2> pair{};
  int size = 0;
  EXPECT_EQ(ncclCommInitRankConfig(&pair[0], 2, id, 0, &config), ncclInProgress);
  EXPECT_EQ(ncclCommCount(pair[0], &size), ncclInvalidArgument);
  ASSERT_OK(ncclCommInitRank(&pair[1], 2, id, 1));
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress) ASSERT_OK(ncclCommGetAsyncError(pair[0], &state));
  ASSERT_OK(ncclCommCount(pair[0], &size));
  EXPECT_EQ(size, 2);
  for (ncclComm_t comm : pair) ASSERT_OK(ncclCommDestroy(comm));
}

// The plugin's interface, written out as structs, which is not how the null GPU builds it.
struct CollectiveEvent {
  uint64_t sequence;
  const char* function;
  const void* send;
  void* receive;
  size_t count;
  int root;
  const char* type;
};

struct EventV5 {
  uint64_t type;
  void* parent;
  int rank;
  CollectiveEvent collective;
};

struct EventV3 {
  uint8_t type;
  void* parent;
  int rank;
  const char* name;
  uint64_t hash;
  CollectiveEvent collective;
};

std::vector<std::string> plugin_log;
constexpr int kCollectiveEvent = 2;
constexpr int kLaunchEvent = 2048;

template <class Event>
ncclResult_t start_event(void*, void** handle, Event* event) {
  *handle = &plugin_log;
  if (event->rank != 0) return ncclSuccess;
  plugin_log.push_back(std::to_string(event->type));
  if (event->type == kCollectiveEvent) {
    const CollectiveEvent& collective = event->collective;
    plugin_log.back() =
        collective.function + (" " + std::to_string(collective.count) + " ") + collective.type;
  }
  return ncclSuccess;
}

ncclResult_t init_v3(void** context, int* mask) {
  *context = &plugin_log;
  *mask = kCollectiveEvent | kLaunchEvent;
  return ncclSuccess;
}

ncclResult_t init_v5(void** context, uint64_t, int* mask, const char*, int, int size, int, void*) {
  return size == 2 ? init_v3(context, mask) : ncclInvalidArgument;
}

ncclResult_t stop_event(void*) { return ncclSuccess; }

ncclResult_t finalize(void*) {
  plugin_log.emplace_back("finalize");
  return ncclSuccess;
}

// A name, then init, startEvent, stopEvent, recordEventState and finalize.
template <class... Functions>
std::array<const void*, 6> plugin_table(Functions*... functions) {
  return {"test", reinterpret_cast<const void*>(functions)...};
}

void expect_plugin_log(const char* quirks, const std::vector<std::string>& expected) {
  in_new_process({{"NCCL_PROFILER_PLUGIN", "STATIC_PLUGIN"}, {"NULLGPU_QUIRKS", quirks}}, [&] {
    std::array<ncclComm_t, 2> comms{};
    ASSERT_OK(ncclCommInitAll(comms.data(), 2, nullptr));
    float* memory = upload(Values(10));
    for (ncclComm_t comm : comms) ASSERT_OK(ncclAllGather(memory, memory, 5, ncclFloat, comm, nullptr));
    for (ncclComm_t comm : comms) ASSERT_OK(ncclCommDestroy(comm));
    EXPECT_EQ(plugin_log, expected);
  });
}

TEST(NcclPlugin, GetsTheNewestInterfaceParentsUnaskedAndTheCollectiveAfterItsLaunch) {
  expect_plugin_log("", {"256", "512", "2048", "1", "AllGather 20 ncclInt8", "finalize", "finalize"});
}

TEST(NcclPlugin, GetsAnOlderInterfaceFromAnOlderNccl) {
  expect_plugin_log("nccl_plugin_version=4", {"1", "AllGather 20 ncclInt8", "finalize", "finalize"});
}

}  // namespace

extern "C" {
__attribute__((visibility("default"))) auto ncclProfiler_v3 =
    plugin_table(init_v3, start_event<EventV3>, stop_event, stop_event, finalize);
__attribute__((visibility("default"))) auto ncclProfiler_v5 =
    plugin_table(init_v5, start_event<EventV5>, stop_event, stop_event, finalize);
}

}  // namespace nullgpu_test
