// Which activity records are wanted, and what they say.
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "nullgpu/common/settings.h"
#include "nullgpu/cupti/buffers.h"
#include "nullgpu/cupti/failures.h"

namespace nullgpu {
namespace {

using Memory = Activity::Memory;

enum class Choice : uint8_t { kAsItsKind, kOn, kOff };

constinit std::array<std::atomic<bool>, CUPTI_ACTIVITY_KIND_COUNT> enabled_kinds{};
constinit std::array<std::array<std::atomic<Choice>, Driver::kMaxCallbackIds>, 2> chosen_calls{};
constinit std::array<std::atomic<size_t>, CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE_DEVICE_GRAPHS + 1>
    attributes{};
constinit std::atomic<int64_t> grids_launched = 0;
constinit std::atomic<bool> host_pinned = false;

// The graph whose nodes this thread is launching, while graphs are traced as a whole.
constinit thread_local CUpti_ActivityGraphTrace2 replay{};
thread_local std::shared_ptr<Span> replay_end;

std::vector<uint64_t>& external_ids(CUpti_ExternalCorrelationKind kind) {
  static thread_local std::array<std::vector<uint64_t>, CUPTI_EXTERNAL_CORRELATION_KIND_SIZE> stacks;
  require(kind > CUPTI_EXTERNAL_CORRELATION_KIND_INVALID && kind < stacks.size(),
          CUPTI_ERROR_INVALID_PARAMETER);
  return stacks[kind];
}

CUpti_ActivityKind kind_of(Api api) {
  return api == Api::kDriver ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME;
}

CUptiResult enable_kind(CUpti_ActivityKind kind, bool enable) {
  require(kind > CUPTI_ACTIVITY_KIND_INVALID && kind < CUPTI_ACTIVITY_KIND_COUNT, CUPTI_ERROR_INVALID_KIND);
  attach();
  if (enabled_kinds[kind].exchange(enable) != enable && kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
    enable ? failures::on_enable_kernels() : failures::on_disable_kernels();
  for (const Api api : {Api::kDriver, Api::kRuntime}) {
    auto& choices = chosen_calls[static_cast<size_t>(api)];
    if (kind == kind_of(api) && !enable) std::fill(choices.begin(), choices.end(), Choice::kAsItsKind);
  }
  update_traced_calls();
  return CUPTI_SUCCESS;
}

CUptiResult choose_call(Api api, CUpti_CallbackId id, uint8_t enable) {
  require(id < Driver::kMaxCallbackIds, CUPTI_ERROR_INVALID_PARAMETER);
  chosen_calls[static_cast<size_t>(api)][id] = enable != 0 ? Choice::kOn : Choice::kOff;
  update_traced_calls();
  return CUPTI_SUCCESS;
}

uint8_t memory_kind(Memory memory) {
  constexpr std::array kKinds{CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE, CUPTI_ACTIVITY_MEMORY_KIND_PINNED,
                              CUPTI_ACTIVITY_MEMORY_KIND_DEVICE, CUPTI_ACTIVITY_MEMORY_KIND_MANAGED};
  return kKinds[static_cast<size_t>(memory)];
}

uint8_t direction(const Activity& copy) {
  const bool to_device = copy.destination >= Memory::kDevice;
  if (copy.source >= Memory::kDevice)
    return to_device ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD : CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
  return to_device ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_HTOH;
}

CUpti_ActivityKernel10 kernel_record(const Activity& kernel) {
  const bool concurrent = enabled_kinds[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL];
  CUpti_ActivityKernel10 record{concurrent ? CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL
                                           : CUPTI_ACTIVITY_KIND_KERNEL};
  record.registersPerThread = 32;
  record.gridX = static_cast<int32_t>(kernel.grid[0]);
  record.gridY = static_cast<int32_t>(kernel.grid[1]);
  record.gridZ = static_cast<int32_t>(kernel.grid[2]);
  record.blockX = static_cast<int32_t>(kernel.block[0]);
  record.blockY = static_cast<int32_t>(kernel.block[1]);
  record.blockZ = static_cast<int32_t>(kernel.block[2]);
  record.dynamicSharedMemory = static_cast<int32_t>(kernel.shared_bytes);
  record.gridId = grids_launched.fetch_add(1, std::memory_order_relaxed) + 1;
  record.name = kernel.name;
  return record;
}

std::atomic<size_t>& attribute_slot(CUpti_ActivityAttribute attribute, const size_t* size,
                                    const void* value) {
  require(attribute < attributes.size() && size != nullptr && value != nullptr,
          CUPTI_ERROR_INVALID_PARAMETER);
  return attributes[attribute];
}

bool is_part_of_whole_graph(const Activity& activity) {
  return activity.graph_id != 0 && enabled_kinds[CUPTI_ACTIVITY_KIND_GRAPH_TRACE];
}

void add_to_replay(const Activity& node, CUcontext context, CUstream stream, Placement placement,
                   uint32_t correlation_id) {
  if (replay.graphId == 0) {
    const auto device = static_cast<uint32_t>(context->device);
    replay = {CUPTI_ACTIVITY_KIND_GRAPH_TRACE,
              correlation_id,
              static_cast<uint64_t>(placement.start_ns),
              0,
              device,
              node.graph_id,
              context->id,
              stream->id,
              nullptr,
              device,
              context->id};
  }
  replay.end = placement.end_ns;
  replay_end = std::move(placement.pending);
}

}  // namespace

void finalize() {
  for (int kind = CUPTI_ACTIVITY_KIND_INVALID + 1; kind < CUPTI_ACTIVITY_KIND_COUNT; ++kind) {
    enable_kind(static_cast<CUpti_ActivityKind>(kind), false);
  }
  buffers::flush(true);
  unsubscribe();
}

bool buffer_is_on_host() { return host_pinned; }

bool records_any_call() {
  return enabled_kinds[CUPTI_ACTIVITY_KIND_DRIVER] || enabled_kinds[CUPTI_ACTIVITY_KIND_RUNTIME];
}

void record_replay() {
  if (replay.graphId == 0) return;
  buffers::append(&replay, sizeof replay, static_cast<int64_t>(replay.end), std::move(replay_end));
  replay = {};
}

bool records_call(Api api, uint32_t id) {
  const Choice choice = chosen_calls[static_cast<size_t>(api)][id].load(std::memory_order_relaxed);
  return choice == Choice::kAsItsKind ? enabled_kinds[kind_of(api)].load(std::memory_order_relaxed)
                                      : choice == Choice::kOn;
}

void record_call(const ApiCall& call, uint32_t correlation_id) {
  const int64_t end_ns = now_ns();
  const CUpti_ActivityAPI record{kind_of(call.api),
                                 call.id,
                                 static_cast<uint64_t>(call.start_ns),
                                 static_cast<uint64_t>(end_ns),
                                 static_cast<uint32_t>(getpid()),
                                 static_cast<uint32_t>(pthread_self()),
                                 correlation_id,
                                 static_cast<uint32_t>(call.status)};
  buffers::append(&record, sizeof record, end_ns);
}

void record_external_ids(uint32_t correlation_id) {
  if (!enabled_kinds[CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION]) return;
  for (int index = CUPTI_EXTERNAL_CORRELATION_KIND_UNKNOWN; index < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE;
       ++index) {
    const auto kind = static_cast<CUpti_ExternalCorrelationKind>(index);
    if (external_ids(kind).empty()) continue;
    const CUpti_ActivityExternalCorrelation record{CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, kind,
                                                   external_ids(kind).back(), correlation_id};
    buffers::append(&record, sizeof record, 0);
  }
}

bool records_work(const Activity& activity) {
  if (is_part_of_whole_graph(activity)) return true;
  switch (activity.kind) {
    case Activity::Kind::kCopy:
      return enabled_kinds[CUPTI_ACTIVITY_KIND_MEMCPY];
    case Activity::Kind::kFill:
      return enabled_kinds[CUPTI_ACTIVITY_KIND_MEMSET];
    default:
      return enabled_kinds[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL] ||
             enabled_kinds[CUPTI_ACTIVITY_KIND_KERNEL];
  }
}

void record_work(const Activity& activity, CUcontext context, CUstream stream, Placement placement,
                 uint32_t correlation_id) {
  if (is_part_of_whole_graph(activity))
    return add_to_replay(activity, context, stream, std::move(placement), correlation_id);
  correlation_id = failures::on_work(activity, correlation_id);
  const auto append = [&](auto record) {
    record.start = placement.start_ns;
    record.end = placement.end_ns;
    record.deviceId = context->device;
    record.contextId = context->id;
    record.streamId = stream->id;
    record.correlationId = correlation_id;
    record.graphId = activity.graph_id;
    record.graphNodeId = activity.graph_node_id;
    buffers::append(&record, sizeof record, placement.end_ns, std::move(placement.pending));
  };
  switch (activity.kind) {
    case Activity::Kind::kCopy:
      return append(CUpti_ActivityMemcpy6{.kind = CUPTI_ACTIVITY_KIND_MEMCPY,
                                          .copyKind = direction(activity),
                                          .srcKind = memory_kind(activity.source),
                                          .dstKind = memory_kind(activity.destination),
                                          .bytes = activity.bytes,
                                          .copyCount = 1});
    case Activity::Kind::kFill:
      return append(CUpti_ActivityMemset4{.kind = CUPTI_ACTIVITY_KIND_MEMSET,
                                          .value = activity.fill_value,
                                          .bytes = activity.bytes,
                                          .memoryKind = memory_kind(activity.destination)});
    default:
      return append(kernel_record(activity));
  }
}

namespace api {

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  failures::note_call("cuptiActivityEnable");
  return enable_kind(kind, true);
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  failures::note_call("cuptiActivityDisable");
  return enable_kind(kind, false);
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t enable) {
  return choose_call(Api::kDriver, id, enable);
}
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t enable) {
  return choose_call(Api::kRuntime, id, enable);
}

// Attributes tune the real CUPTI's memory. Here only the place of its buffer has an effect, until the first
// context has its buffer.
CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t* size, void* value) {
  std::atomic<size_t>& slot = attribute_slot(attribute, size, value);
  size_t number = 0;
  std::memcpy(&number, value, std::min(*size, sizeof number));
  if (attribute == CUPTI_ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED) {
    const uint64_t error = settings().quirks.host_pinned_error;
    require(error == 0, static_cast<int>(error));
    if (attach().current_context() == nullptr) host_pinned = number != 0;
  }
  slot = number;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetAttribute(CUpti_ActivityAttribute attribute, size_t* size, void* value) {
  const size_t number = attribute_slot(attribute, size, value);
  std::memcpy(value, &number, *size = std::min(*size, sizeof number));
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
  external_ids(kind).push_back(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t* last_id) {
  std::vector<uint64_t>& ids = external_ids(kind);
  if (ids.empty()) return CUPTI_ERROR_QUEUE_EMPTY;
  if (last_id != nullptr) *last_id = ids.back();
  ids.pop_back();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize() {
  finalize();
  return CUPTI_SUCCESS;
}

}  // namespace api
}  // namespace nullgpu
