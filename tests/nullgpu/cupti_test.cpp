// CUPTI, against its headers and its guide.
#include <functional>
#include <map>
#include <set>

#include "tests/nullgpu/fixtures.h"

namespace nullgpu_test {
namespace {

class Subscription {
 public:
  using Listener = std::function<void(CUpti_CallbackId id, const void* data)>;

  explicit Subscription(Listener listener) : listener_(std::move(listener)) {
    status = cuptiSubscribe(
        &handle_,
        [](void* self, CUpti_CallbackDomain, CUpti_CallbackId id, const void* data) {
          static_cast<Subscription*>(self)->listener_(id, data);
        },
        this);
  }
  Subscription(const Subscription&) = delete;
  ~Subscription() { cuptiUnsubscribe(handle_); }

  void enable(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    cuptiEnableCallback(1, handle_, domain, id);
  }

  CUptiResult status;

 private:
  Listener listener_;
  CUpti_SubscriberHandle handle_ = nullptr;
};

const CUpti_CallbackData& call_of(const void* data) { return *static_cast<const CUpti_CallbackData*>(data); }

TEST(Callbacks, ThereIsOneSubscriberAtATime) {
  const Subscription first(nullptr);
  ASSERT_OK(first.status);
  EXPECT_EQ(Subscription(nullptr).status, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
}

TEST(Callbacks, ARuntimeCallAndItsDriverCallShareAnIdAndNest) {
  ASSERT_OK(cudaFree(nullptr));
  std::vector<std::string> seen;
  std::set<uint32_t> ids;
  Subscription subscription([&](CUpti_CallbackId id, const void* data) {
    const CUpti_CallbackData& call = call_of(data);
    ids.insert(call.correlationId);
    if (call.callbackSite == CUPTI_API_ENTER) {
      *call.correlationData = id;
      seen.emplace_back(call.functionName);
    } else {
      EXPECT_EQ(*call.correlationData, id);
      seen.push_back(std::to_string(*static_cast<int*>(call.functionReturnValue)));
    }
    if (id == CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2) {
      EXPECT_EQ(static_cast<const cuMemAlloc_v2_params*>(call.functionParams)->bytesize, size_t{1} << 50);
    }
  });
  subscription.enable(CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_cudaMalloc_v3020);
  subscription.enable(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2);
  void* memory = nullptr;
  EXPECT_EQ(cudaMalloc(&memory, size_t{1} << 50), cudaErrorMemoryAllocation);
  ASSERT_OK(cudaDeviceSynchronize());
  EXPECT_EQ(seen, (std::vector<std::string>{"cudaMalloc", "cuMemAlloc_v2", "2", "2"}));
  EXPECT_EQ(ids.size(), 1U);
}

TEST(Activity, RecordsMatchTheirLaunchesButNotTheirOrder) {
  KernelRecords records;
  std::vector<uint32_t> launched;
  Subscription subscription([&](CUpti_CallbackId, const void* data) {
    EXPECT_STREQ(call_of(data).symbolName, "named");
    if (call_of(data).callbackSite == CUPTI_API_EXIT) launched.push_back(call_of(data).correlationId);
  });
  subscription.enable(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
  CUfunction kernel = load_kernel("named");
  cudaStream_t stream = new_stream();
  uint32_t stream_id = 0;
  uint64_t before = 0;
  uint64_t after = 0;
  ASSERT_OK(cuptiGetStreamIdEx(nullptr, stream, 0, &stream_id));
  cuptiGetTimestamp(&before);
  for (int count = 0; count < 4; ++count) ASSERT_OK(launch(kernel, stream));
  ASSERT_OK(cudaStreamSynchronize(stream));
  cuptiGetTimestamp(&after);

  auto delivered = records.flush();
  const auto start_of = [](const auto& record) { return record.start; };
  EXPECT_FALSE(std::ranges::is_sorted(delivered, {}, start_of));
  std::ranges::sort(delivered, {}, start_of);
  ASSERT_EQ(delivered.size(), 4U);
  for (size_t index = 0; index < delivered.size(); ++index) {
    const CUpti_ActivityKernel10& record = delivered[index];
    EXPECT_EQ(+record.correlationId, launched[index]);
    EXPECT_EQ(+record.streamId, stream_id);
    EXPECT_EQ(+record.gridZ, 4);
    EXPECT_STREQ(record.name, "named");
    EXPECT_GE(+record.start, std::exchange(before, +record.end));
  }
  EXPECT_LE(before, after + 1000);
}

TEST(Activity, UnfinishedWorkWithholdsItsBufferUnlessTheFlushIsForced) {
  KernelRecords records;
  CUfunction kernel = load_kernel("k");
  cudaStream_t stream = new_stream();
  ASSERT_OK(launch(kernel, stream));
  ASSERT_OK(cudaStreamSynchronize(stream));
  const Gate gate(stream);
  ASSERT_OK(launch(kernel, stream));
  EXPECT_TRUE(records.flush().empty());
  const auto forced = records.flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  ASSERT_EQ(forced.size(), 2U);
  EXPECT_EQ(
      std::ranges::count_if(forced, [](const auto& record) { return record.start == 0 && record.end == 0; }),
      1);
}

TEST(Activity, FullBuffersComeBackUnaskedFromAnotherThread) {
  in_new_process({}, [] {
    static std::atomic<bool> came_back = false;
    static const std::thread::id launcher = std::this_thread::get_id();
    ASSERT_OK(cuptiActivityRegisterCallbacks(
        [](uint8_t** buffer, size_t* size, size_t*) {
          *buffer = static_cast<uint8_t*>(std::malloc(*size = 1024));
        },
        [](CUcontext, uint32_t, uint8_t*, size_t, size_t) {
          EXPECT_NE(std::this_thread::get_id(), launcher);
          came_back = true;
          came_back.notify_all();
        }));
    ASSERT_OK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
    for (int count = 0; count < 6; ++count) ASSERT_OK(launch(load_kernel("k")));
    came_back.wait(false);
  });
}

TEST(Activity, TimesAreOnTheClientsClock) {
  in_new_process({}, [] {
    const auto doubled = [] {
      return static_cast<uint64_t>(2 * std::chrono::steady_clock::now().time_since_epoch().count());
    };
    ASSERT_OK(cuptiActivityRegisterTimestampCallback(doubled));
    KernelRecords records;
    ASSERT_OK(launch(load_kernel("k")));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const auto record = records.finished().at(0);
    EXPECT_NEAR(seconds_of(record), 2 * 10e-6, 1e-6);
    EXPECT_LT(+record.end, doubled());
  });
}

TEST(Activity, QuirksWrapIdsAndGrowDropAndAddRecords) {
  const char* quirks =
      "first_correlation_id=4294967295,kernel_record_bytes=224,drop_record_every=4,unknown_record_every=3";
  in_new_process({{"NULLGPU_QUIRKS", quirks}}, [] {
    KernelRecords records;
    CUfunction kernel = load_kernel("k");
    for (int count = 0; count < 4; ++count) ASSERT_OK(launch(kernel));
    std::vector<uint32_t> ids;
    for (const auto& record : records.finished()) ids.push_back(record.correlationId);
    EXPECT_EQ(ids, (std::vector<uint32_t>{4294967295, 1, 2}));
    EXPECT_EQ(KernelRecords::others, 1);
    for (const size_t expected : {1, 0}) {
      size_t dropped = 0;
      ASSERT_OK(cuptiActivityGetNumDroppedRecords(nullptr, 0, &dropped));
      EXPECT_EQ(dropped, expected);
    }
  });
}

void replay_a_graph() {
  KernelRecords records;
  std::vector<uint64_t> created;
  std::map<uint64_t, uint64_t> original_of;
  Subscription subscription([&](CUpti_CallbackId id, const void* data) {
    const auto& graph =
        *static_cast<CUpti_GraphData*>(static_cast<const CUpti_ResourceData*>(data)->resourceDescriptor);
    uint64_t node = 0;
    cuptiGetGraphNodeId(graph.node, &node);
    if (id == CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED) created.push_back(node);
    if (id == CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED)
      cuptiGetGraphNodeId(graph.originalNode, &original_of[node]);
  });
  subscription.enable(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED);
  subscription.enable(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED);
  cudaStream_t stream = new_stream();
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (const char* name : {"first", "second"}) ASSERT_OK(launch(load_kernel(name), stream));
  ASSERT_OK(cudaStreamEndCapture(stream, &graph));
  ASSERT_OK(cudaGraphInstantiate(&executable, graph));
  EXPECT_TRUE(records.finished().empty());
  ASSERT_EQ(std::set(created.begin(), created.end()).size(), 4U);

  for (int replay = 0; replay < 2; ++replay) ASSERT_OK(cudaGraphLaunch(executable, stream));
  const auto replayed = records.finished();
  uint32_t executable_id = 0;
  ASSERT_OK(cuptiGetGraphExecId(executable, &executable_id));
  ASSERT_EQ(replayed.size(), 4U);
  EXPECT_EQ(+replayed[0].correlationId, +replayed[1].correlationId);
  EXPECT_NE(+replayed[1].correlationId, +replayed[2].correlationId);
  EXPECT_EQ(+replayed[3].graphId, executable_id);
  EXPECT_EQ(original_of.at(+replayed[3].graphNodeId), created[1]);
}

// Only in CUPTI's first session, as it poses as a release before 13.1 Update 1.
TEST(Graphs, AReplayHasOneIdAndTheNodesOfTheClone) { in_new_process({}, replay_a_graph); }

cudaGraphExec_t graph_of_two_kernels(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  for (const char* name : {"first", "second"}) launch(load_kernel(name), stream);
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&executable, graph);
  return executable;
}

TEST(Graphs, KeepTheirFirstIdInLaterSessionsOfOlderReleases) {
  for (const bool fixed : {false, true}) {
    in_new_process({{"NULLGPU_QUIRKS", fixed ? "cupti_version=130101" : "cupti_version=130100"}}, [&] {
      cudaStream_t stream = new_stream();
      cudaGraphExec_t executable = graph_of_two_kernels(stream);
      std::set<uint32_t> ids;
      for (int session = 0; session < 2; ++session) {
        KernelRecords records;
        ASSERT_OK(cudaGraphLaunch(executable, stream));
        ids.insert(records.finished().back().correlationId);
      }
      EXPECT_EQ(ids.size(), fixed ? 2U : 1U);
    });
  }
}

TEST(Graphs, ThatAreTracedWholeHaveNoRecordsOfTheirNodes) {
  in_new_process({}, [] {
    cudaStream_t stream = new_stream();
    cudaGraphExec_t executable = graph_of_two_kernels(stream);
    KernelRecords records;
    ASSERT_OK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_GRAPH_TRACE));
    ASSERT_OK(cudaGraphLaunch(executable, stream));
    ASSERT_OK(launch(load_kernel("eager"), stream));
    EXPECT_EQ(records.finished().size(), 1U);
  });
}

}  // namespace
}  // namespace nullgpu_test
