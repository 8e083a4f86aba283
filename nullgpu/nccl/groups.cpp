// Groups, and the kernels that their operations become. A call outside a group is a group of its own.
#include <algorithm>
#include <thread>

#include "nullgpu/common/planned_faults.h"
#include "nullgpu/common/settings.h"
#include "nullgpu/nccl/communicator.h"

namespace nullgpu {
namespace {

// One communicator's part of a group.
struct Batch {
  ncclComm* comm;
  std::vector<std::function<void()>> deferred = {};
  std::vector<CUstream> streams = {};  // The kernels run in the first.
  std::vector<Operation> collectives = {};
  std::vector<Operation> transfers = {};
};

struct Group {
  int depth = 0;
  std::vector<Batch> batches;
  std::shared_ptr<Profiler> profiler;  // That of the first communicator, which reports the group as a whole.
  void* profiler_event = nullptr;
};

Group& current_group() {
  static thread_local Group group;
  return group;
}

Batch& batch_of(ncclComm& comm) {
  std::vector<Batch>& batches = current_group().batches;
  const auto found = std::ranges::find(batches, &comm, &Batch::comm);
  return found != batches.end() ? *found : batches.emplace_back(Batch{&comm});
}

class ContextGuard {
 public:
  explicit ContextGuard(CUcontext context) { check(DRIVER(cuCtxPushCurrent)(context)); }
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard() { DRIVER(cuCtxPopCurrent)(nullptr); }
};

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(DRIVER(cuStreamIsCapturing)(stream, &status));
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void make_wait(CUstream waiting, CUstream awaited) {
  CUevent event = nullptr;
  check(DRIVER(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING));
  check(DRIVER(cuEventRecord)(event, awaited));
  check(DRIVER(cuStreamWaitEvent)(waiting, event, 0));
  check(DRIVER(cuEventDestroy)(event));
}

// As in NCCL, a name says Sum and RING_LL whatever runs, has unsigned integers only, and tells only of the
// first operation.
std::string kernel_name(const Operation& operation) {
  constexpr std::array kTypes{"u8",  "u8",  "u32", "u32",  "u64",    "u64",
                              "f16", "f32", "f64", "bf16", "f8e4m3", "f8e5m2"};
  std::string name = "ncclDevKernel_";
  if (operation.is_point_to_point()) {
    name += "SendRecv";
  } else {
    name += function_name(operation.function);
    if (operation.reduces()) name += std::string("_Sum_") + kTypes[operation.type];
    name += "_RING_LL";
  }
  return "_Z" + std::to_string(name.size()) + name + "24ncclDevKernelArgsStorageILm4096EE";
}

// The plugin's events for a kernel's operations, which the proxy may need before the launching thread has
// them.
struct ProfilerEvents {
  std::mutex mutex;
  std::vector<void*> events;
};

void launch_kernel(const Batch& batch, const std::vector<Operation>& operations, void* group_event,
                   bool captured) {
  if (operations.empty()) return;
  const std::shared_ptr<Profiler>& profiler = batch.comm->profiler;
  CUstream stream = batch.streams.front();
  const auto reported = std::make_shared<ProfilerEvents>();
  const std::lock_guard lock(reported->mutex);
  Proxy::Observer observer;
  if (profiler) {
    observer = [reported, weak = std::weak_ptr(profiler)](int64_t start_ns, int64_t end_ns) {
      const std::lock_guard lock(reported->mutex);
      if (const auto profiler = weak.lock()) profiler->report_times(reported->events, start_ns, end_ns);
    };
  }
  void* launch_event = profiler ? profiler->start_launch(group_event, stream) : nullptr;
  const bool breaks = batch.comm->context->device == planned_faults().network_device &&
                      operations.front().count == planned_faults().network_count;
  Proxy& proxy = *batch.comm->proxy;
  check(launch({kernel_name(operations.front()).c_str(), stream, 0, 2, 512,
                breaks ? proxy.make_broken_kernel() : proxy.make_kernel(operations, std::move(observer))}));
  if (!profiler) return;
  profiler->stop(launch_event);
  reported->events = profiler->report_operations(operations, captured);
}

// NCCL connects its ranks at their first operation. The memory is not given back.
void take_buffers(ncclComm& comm) {
  const uint64_t bytes = settings().communicator_bytes;
  if (bytes == 0 || comm.fabric().size == 1 || std::exchange(comm.has_buffers, true)) return;
  require(find_driver()->allocate_global(bytes) != 0, ncclUnhandledCudaError);
}

void launch_batch(const Batch& batch, void* group_event) {
  if (batch.streams.empty()) return;
  take_buffers(*batch.comm);
  CUstream stream = batch.streams.front();
  const bool captured = is_capturing(stream);
  for (size_t other = 1; other < batch.streams.size(); ++other) make_wait(stream, batch.streams[other]);
  if (!captured) check(DRIVER(cuStreamWaitEvent)(stream, batch.comm->last_kernel, 0));
  launch_kernel(batch, batch.collectives, group_event, captured);
  launch_kernel(batch, batch.transfers, group_event, captured);
  if (!captured) check(DRIVER(cuEventRecord)(batch.comm->last_kernel, stream));
  for (size_t other = 1; other < batch.streams.size(); ++other) make_wait(batch.streams[other], stream);
}

ncclResult_t in_context(const Batch& batch, const std::function<void()>& work) {
  return status_of([&] {
    const ContextGuard guard(batch.comm->context);
    work();
    return ncclSuccess;
  });
}

ncclResult_t run(const Group& group) {
  std::vector<ncclResult_t> results(group.batches.size(), ncclSuccess);
  {
    // The ranks that one thread drives wait for each other, so each needs a thread of its own.
    std::vector<std::jthread> threads;
    for (size_t index = 0; index < results.size(); ++index) {
      const Batch& batch = group.batches[index];
      if (batch.deferred.empty()) continue;
      threads.emplace_back([&batch, &result = results[index]] {
        result = in_context(batch,
                            [&] { std::ranges::for_each(batch.deferred, [](const auto& work) { work(); }); });
      });
    }
  }
  ncclResult_t result = results.empty() ? ncclSuccess : std::ranges::max(results);
  for (const Batch& batch : group.batches) {
    if (result == ncclSuccess) result = in_context(batch, [&] { launch_batch(batch, group.profiler_event); });
  }
  if (group.profiler) group.profiler->stop(group.profiler_event);
  return result;
}

// One rank needs no communication, so NCCL makes a copy, or nothing, and tells its plugin nothing.
void run_alone(ncclComm& comm, CUstream stream, const Operation& operation) {
  const ContextGuard guard(comm.context);
  if (operation.scale != 1) {
    check(launch({"_ZN12_GLOBAL__N_113oneRankReduceI13FuncPreMulSumIfEEEvPvS3_mmb", stream, 0, 1, 512,
                  comm.proxy->make_kernel({operation}, nullptr)}));
  } else if (operation.send != operation.receive) {
    check(DRIVER(cuMemcpyDtoDAsync)(to_address(operation.receive), to_address(operation.send),
                                    operation.bytes(), stream));
  }
}

}  // namespace

void open_group() { ++current_group().depth; }

ncclResult_t close_group() {
  if (current_group().depth == 0) return ncclInvalidUsage;
  if (--current_group().depth > 0) return ncclSuccess;
  Group group = std::exchange(current_group(), {});
  if (std::ranges::all_of(group.batches, [](const Batch& batch) { return batch.comm->blocking; }))
    return run(group);
  for (const Batch& batch : group.batches) batch.comm->state = ncclInProgress;
  std::thread([group = std::move(group)]() mutable {
    const ncclResult_t result = run(group);
    group.profiler.reset();
    for (const Batch& batch : group.batches) batch.comm->state = result;
  }).detach();
  return ncclInProgress;
}

ncclResult_t defer(ncclComm& comm, std::function<void()> work) {
  open_group();
  batch_of(comm).deferred.push_back(std::move(work));
  return close_group();
}

void enqueue(ncclComm& comm, CUstream stream, Operation operation) {
  if (!operation.is_point_to_point()) {
    if (operation.count == 0) return;
    if (comm.fabric().size == 1) return run_alone(comm, stream, operation);
  }
  Group& group = current_group();
  if (comm.profiler) {
    const ContextGuard guard(comm.context);
    const bool captured = is_capturing(stream);
    if (!group.profiler) {
      group.profiler = comm.profiler;
      group.profiler_event = comm.profiler->start_group_call(group.depth, captured);
    }
    operation.profiler_event = comm.profiler->report_call(operation, group.profiler_event, stream, captured);
  }
  Batch& batch = batch_of(comm);
  if (std::ranges::count(batch.streams, stream) == 0) batch.streams.push_back(stream);
  (operation.is_point_to_point() ? batch.transfers : batch.collectives).push_back(operation);
}

namespace api {

ncclResult_t ncclGroupStart() {
  open_group();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return close_group(); }

// Drops the group without launching anything.
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simulation) {
  require(current_group().depth == 1, ncclInvalidUsage);
  const Group group = std::exchange(current_group(), {});
  if (group.profiler) group.profiler->stop(group.profiler_event);
  int64_t total_ns = 0;
  for (const Batch& batch : group.batches) {
    for (const Operation& operation : batch.collectives)
      total_ns += batch.comm->fabric().duration_ns(operation);
  }
  if (simulation != nullptr) simulation->estimatedTime = static_cast<float>(total_ns) / 1000;
  return ncclSuccess;
}

}  // namespace api
}  // namespace nullgpu
