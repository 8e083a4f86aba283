// Versions 2 to 5 of NCCL's profiler interface, for which NCCL ships no header.
// NCCL reports a kernel's operations just after launching it; write/late_collectives.h puts them ahead.
#include "shim/capture/nccl_plugin.h"

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <string_view>

#include "shim/capture/driver.h"
#include "shim/record/recorder.h"
#include "shim/session.h"

namespace fastmon::shim {
namespace {

enum EventType : uint8_t { kGroupEvent = 1, kCollectiveEvent = 2, kTransferEvent = 4 };

template <int kVersion>
struct Descriptor {
  std::conditional_t<(kVersion >= 5), uint64_t, uint8_t> type;
  void* parent;
  int rank;
};

// Before version 4, each operation's fields begin with these.
struct CommunicatorFields {
  const char* name;
  uint64_t hash;
};

struct CollectiveFields {
  uint64_t sequence;
  const char* function;
  const void *send, *receive;
  size_t count;
  int root;
  const char* type;
};

struct TransferFields {
  const char* function;
  const void* buffer;
  const char* type;
  size_t count;
  int peer;
};

// One communicator. Its id stays 0 until it is in the trace.
struct Context {
  int device;
  std::atomic<uint32_t> id{0};
};

std::atomic<bool> wrapped{false};

template <typename Meaning, size_t kCount>
Meaning meaning_of(const char* name, const std::pair<std::string_view, Meaning> (&names)[kCount]) {
  if (name == nullptr) return Meaning::kUnknown;
  const auto* found = std::ranges::find(names, name, &std::pair<std::string_view, Meaning>::first);
  return found != std::end(names) ? found->second : Meaning::kUnknown;
}

CollectiveKind kind_named(const char* name) {
  using enum CollectiveKind;
  static constexpr std::pair<std::string_view, CollectiveKind> kNames[] = {
      {"AllReduce", kAllReduce}, {"AllGather", kAllGather}, {"ReduceScatter", kReduceScatter},
      {"Broadcast", kBroadcast}, {"Reduce", kReduce},       {"Send", kSend},
      {"Recv", kReceive},        {"AlltoAll", kAllToAll},   {"Gather", kGather},
      {"Scatter", kScatter}};
  return meaning_of(name, kNames);
}

DataType nccl_type_named(const char* name) {
  using enum DataType;
  // NCCL has no name for ncclUint8.
  static constexpr std::pair<std::string_view, DataType> kNames[] = {
      {"ncclBfloat16", kBf16}, {"ncclFloat32", kF32}, {"ncclFloat16", kF16},    {"ncclInt8", kI8},
      {"Unknown", kI8},        {"ncclInt32", kI32},   {"ncclUint32", kI32},     {"ncclInt64", kI64},
      {"ncclUint64", kI64},    {"ncclFloat64", kF64}, {"ncclFloat8e4m3", kFp8}, {"ncclFloat8e5m2", kFp8}};
  return meaning_of(name, kNames);
}

Collective collective_of(const CollectiveFields& fields) {
  const CollectiveKind kind = kind_named(fields.function);
  const bool rooted = kind == CollectiveKind::kBroadcast || kind == CollectiveKind::kReduce;
  return {.kind = kind,
          .type = nccl_type_named(fields.type),
          .peer = rooted ? fields.root : -1,
          .count = static_cast<int64_t>(fields.count),
          .send = reinterpret_cast<Address>(fields.send),
          .receive = reinterpret_cast<Address>(fields.receive)};
}

Collective collective_of(const TransferFields& fields) {
  Collective transfer{.kind = kind_named(fields.function),
                      .type = nccl_type_named(fields.type),
                      .peer = fields.peer,
                      .count = static_cast<int64_t>(fields.count)};
  (transfer.kind == CollectiveKind::kSend ? transfer.send : transfer.receive) =
      reinterpret_cast<Address>(fields.buffer);
  return transfer;
}

void announce(Context& context, uint64_t hash, int rank, int size) {
  // Far above the wrappers' ids.
  static std::atomic<uint32_t> last_id{1 << 24};
  context.id = ++last_id;
  record(context.device, Communicator{context.id, hash, rank, size});
}

// A plugin that fails makes NCCL warn, so one that has nothing to do succeeds, and asks for no event.
ncclResult_t init_unnamed(void** context, int* mask) {
  *context = wrapped || is_off() ? nullptr : new (std::nothrow) Context{current_device()};
  if (*context != nullptr)
    __atomic_store_n(mask, kGroupEvent | kCollectiveEvent | kTransferEvent, __ATOMIC_RELAXED);
  if (*context == nullptr) *context = &wrapped;
  return ncclSuccess;
}

Context* context_of(void* context) { return context != &wrapped ? static_cast<Context*>(context) : nullptr; }

ncclResult_t init_v4(void** context, int* mask, const char*, uint64_t hash, int, int size, int rank, void*) {
  init_unnamed(context, mask);
  if (Context* own = context_of(*context)) announce(*own, hash, rank, size);
  return ncclSuccess;
}

ncclResult_t init_v5(void** context, uint64_t hash, int* mask, const char* name, int nodes, int size,
                     int rank, void* logger) {
  return init_v4(context, mask, name, hash, nodes, size, rank, logger);
}

template <int kVersion>
ncclResult_t start_event(void* opaque, void** handle, const Descriptor<kVersion>* event) {
  Context* context = context_of(opaque);
  // NCCL reports a group's operations, and its end, only if the group has a handle.
  *handle = event->type == kGroupEvent ? context : nullptr;
  if (context == nullptr || (event->type != kCollectiveEvent && event->type != kTransferEvent))
    return ncclSuccess;
  const void* fields = event + 1;
  if constexpr (kVersion < 4) {
    const auto* communicator = static_cast<const CommunicatorFields*>(fields);
    if (context->id == 0) announce(*context, communicator->hash, event->rank, 0);
    fields = communicator + 1;
  }
  Collective collective = event->type == kCollectiveEvent
                              ? collective_of(*static_cast<const CollectiveFields*>(fields))
                              : collective_of(*static_cast<const TransferFields*>(fields));
  collective.communicator = context->id;
  record(context->device, collective);
  return ncclSuccess;
}

ncclResult_t stop_event(void* group) {
  if (group != nullptr) record(static_cast<Context*>(group)->device, Collective{});
  return ncclSuccess;
}

ncclResult_t ignore_state(void*, int, void*) { return ncclSuccess; }

ncclResult_t finalize(void* context) {
  delete context_of(context);
  return ncclSuccess;
}

}  // namespace

template <typename Init, int kVersion>
struct NcclProfiler {
  const char* name;
  Init* init;
  ncclResult_t (*start)(void*, void**, const void*) = [](void* context, void** handle, const void* event) {
    return start_event(context, handle, static_cast<const Descriptor<kVersion>*>(event));
  };
  ncclResult_t (*stop)(void*) = stop_event;
  ncclResult_t (*record_state)(void*, int, void*) = ignore_state;
  ncclResult_t (*finish)(void*) = finalize;
};

void note_wrapped_nccl() {
  if (!wrapped.load(std::memory_order_relaxed)) wrapped = true;
}

extern "C" {
FASTMON_EXPORT constinit NcclProfiler<decltype(init_unnamed), 2> ncclProfiler_v2{"fastmon", init_unnamed};
FASTMON_EXPORT constinit NcclProfiler<decltype(init_unnamed), 3> ncclProfiler_v3{"fastmon", init_unnamed};
FASTMON_EXPORT constinit NcclProfiler<decltype(init_v4), 4> ncclProfiler_v4{"fastmon", init_v4};
FASTMON_EXPORT constinit NcclProfiler<decltype(init_v5), 5> ncclProfiler_v5{"fastmon", init_v5};
}

}  // namespace fastmon::shim
