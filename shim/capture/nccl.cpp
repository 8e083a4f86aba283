// Wrappers of NCCL's collectives, groups and communicators.
#include <nccl.h>
#include <unistd.h>

#include <utility>

#include "shim/capture/communicators.h"
#include "shim/capture/driver.h"
#include "shim/capture/hook.h"
#include "shim/capture/nccl_plugin.h"
#include "shim/record/recorder.h"
#include "shim/session.h"
#include "shim/tail/signs.h"

namespace fastmon::shim {
namespace {

// Set by a split inside a group, so that other groups end without taking a lock.
[[gnu::tls_model("initial-exec")]] constinit thread_local bool group_has_children = false;

bool accepted(ncclResult_t result) { return result == ncclSuccess || result == ncclInProgress; }
bool ready(ncclResult_t result) { return result == ncclSuccess && this_thread.group_depth == 0; }

DataType element_type(ncclDataType_t type) {
  using enum DataType;
  constexpr DataType kTypes[] = {kI8, kI8, kI32, kI32, kI64, kI64, kF16, kF32, kF64, kBf16, kFp8, kFp8};
  return static_cast<size_t>(type) < std::size(kTypes) ? kTypes[type] : kUnknown;
}

void add_to_group(const Collective& collective, int16_t device) {
  contained([&] {
    if (!this_thread.known) meet_thread();
    if (this_thread.group == nullptr) this_thread.group = new std::vector<GroupedCollective>;
    this_thread.group->push_back({collective, device});
  });
}

struct Transfer {
  const char* call;
  CollectiveKind kind;
  const void *send, *receive;
  size_t count;
  ncclDataType_t type;
  int peer;
  ncclComm_t communicator;
};

template <typename... Arguments>
ncclResult_t run_collective(ncclResult_t (*real)(Arguments...), const void* caller, const Transfer& transfer,
                            std::type_identity_t<Arguments>... arguments) {
  if (real == nullptr) return ncclSystemError;
  const KnownCommunicator* known = LibraryCall::wanted() && transfer.communicator != nullptr
                                       ? find_communicator(transfer.communicator, caller)
                                       : nullptr;
  if (known == nullptr) return real(arguments...);
  Collective collective{.kind = transfer.kind,
                        .type = element_type(transfer.type),
                        .communicator = known->id,
                        .peer = transfer.peer,
                        .count = static_cast<int64_t>(transfer.count),
                        .send = reinterpret_cast<Address>(transfer.send),
                        .receive = reinterpret_cast<Address>(transfer.receive)};
  const bool grouped = this_thread.group_depth > 0;
  const auto describe = [&](CallId call, int) {
    collective.call = call;
    if (!grouped) record(known->device, collective);
  };
  LibraryCall call(describe);
  if (!known->blocking) call.announce(known->device);
  // NCCL connects to the peers in a communicator's first collectives, and waits for them before it launches.
  enter_wait(transfer.call);
  const ncclResult_t result = real(arguments...);
  leave_wait();
  if (accepted(result)) {
    call.announce(known->device);
    if (grouped) add_to_group(collective, known->device);
  } else {
    note_nccl_result(transfer.call, result, known->device, known->id);
  }
  return result;
}

// For a call that may wait for other ranks.
ncclResult_t wait_in(const char* call, const auto& work) {
  enter_wait(call);
  const ncclResult_t result = work();
  leave_wait();
  if (!accepted(result)) note_nccl_result(call, result, -1, 0);
  return result;
}

// Whether that closed the outermost group, which is when its kernels are launched.
bool leave_group() { return this_thread.group_depth > 0 && --this_thread.group_depth == 0; }

ncclResult_t end_group(ncclResult_t (*real)()) {
  if (real == nullptr) return ncclSystemError;
  if (!LibraryCall::wanted() || !leave_group()) return real();
  const auto describe = [](CallId call, int) {
    if (this_thread.group == nullptr) return;
    for (auto& [collective, device] : *this_thread.group) {
      collective.call = call;
      record(device, collective);
    }
    this_thread.group->clear();
  };
  LibraryCall call(describe);
  call.announce(0);
  const ncclResult_t result = wait_in("ncclGroupEnd", real);
  if (std::exchange(group_has_children, false)) settle_children();
  return result;
}

// Keeps NCCL's calls of itself, such as the groups that it opens, from being taken for the job's.
template <typename... Arguments>
ncclResult_t forward(ncclResult_t (*real)(Arguments...), std::type_identity_t<Arguments>... arguments) {
  if (real == nullptr) return ncclSystemError;
  if (!LibraryCall::wanted()) return real(arguments...);
  note_wrapped_nccl();
  const auto nothing = [](CallId, int) {};
  const LibraryCall call(nothing);
  return real(arguments...);
}

template <typename... Arguments>
ncclResult_t meet(const char* call, ncclResult_t (*real)(Arguments...),
                  std::type_identity_t<Arguments>... arguments) {
  if (!LibraryCall::wanted()) return forward(real, arguments...);
  // A job may hang here before it has done anything else that starts a trace.
  if (!is_recording()) record(current_device(), DeviceUse{});
  return wait_in(call, [&] { return forward(real, arguments...); });
}

ncclResult_t joined(ncclResult_t result, const ncclComm_t* place, const ncclUniqueId* id, int rank, int size,
                    const void* caller) {
  if (accepted(result) && LibraryCall::wanted()) {
    add_communicator(*place, hash_bytes(id, sizeof *id), rank, size, ready(result), caller);
  }
  return result;
}

ncclResult_t destroy(const char* call, ncclResult_t (*real)(ncclComm_t), ncclComm_t communicator) {
  remove_communicator(communicator);
  return meet(call, real, communicator);
}

// A watchdog polls this many times a second, and gets the same error each time.
void note_async_error(ncclComm_t communicator, ncclResult_t error) {
  static std::atomic<ncclComm_t> failed{nullptr};
  if (is_off() || failed.exchange(communicator) == communicator) return;
  const KnownCommunicator* known = recorded_communicator(communicator);
  note_nccl_result("ncclCommGetAsyncError", error, known != nullptr ? known->device : -1,
                   known != nullptr ? known->id : 0);
}

}  // namespace
}  // namespace fastmon::shim

using namespace fastmon::shim;
using fastmon::CollectiveKind;

#define FASTMON_NCCL(name) FASTMON_REAL(name, FASTMON_CALLER)
#define FASTMON_MEET(name, ...) meet(#name, FASTMON_NCCL(name), __VA_ARGS__)
// clang-format off
#define FASTMON_COLLECTIVE(name, kind, send, receive, peer, ...)                    \
  run_collective(FASTMON_NCCL(name), FASTMON_CALLER,                                \
                 {#name, CollectiveKind::kind, send, receive, count, type, peer, comm}, __VA_ARGS__)

// The table's collectives differ only in the parameters after the type.
#define FASTMON_PLAIN(name, kind) FASTMON_TWINS(name, kind, -1, (), ())
#define FASTMON_WITH_OP(name, kind) FASTMON_TWINS(name, kind, -1, (ncclRedOp_t op,), (op,))
#define FASTMON_WITH_ROOT(name, kind) FASTMON_TWINS(name, kind, root, (int root,), (root,))
#define FASTMON_WITH_OP_AND_ROOT(name, kind) \
  FASTMON_TWINS(name, kind, root, (ncclRedOp_t op, int root,), (op, root,))

#define FASTMON_PARAMETERS(own)                                                                              \
  const void* send, void* receive, size_t count, ncclDataType_t type, FASTMON_UNPACK own ncclComm_t comm,    \
  cudaStream_t stream
#define FASTMON_ARGUMENTS(own) send, receive, count, type, FASTMON_UNPACK own comm, stream

// The twin with a configuration is newer than the build's nccl.h may be. Its namespace keeps it clear of
// NVIDIA's declaration where the header does have one.
#define FASTMON_TWINS(name, kind, peer, parameters, arguments)                                               \
  extern "C" FASTMON_EXPORT ncclResult_t name(FASTMON_PARAMETERS(parameters)) {                              \
    return FASTMON_COLLECTIVE(name, kind, send, receive, peer, FASTMON_ARGUMENTS(arguments));                \
  }                                                                                                          \
  namespace configurable {                                                                                   \
  FASTMON_EXPORT ncclResult_t name##Config(FASTMON_PARAMETERS(parameters), const void* config)               \
      __asm__(#name "Config");                                                                               \
  ncclResult_t name##Config(FASTMON_PARAMETERS(parameters), const void* config) {                            \
    return FASTMON_COLLECTIVE(name##Config, kind, send, receive, peer, FASTMON_ARGUMENTS(arguments),         \
                              config);                                                                       \
  }                                                                                                          \
  }
#define FASTMON_DEFINE_COLLECTIVE(name, parameters, kind) FASTMON_##parameters(name, kind)

FASTMON_COLLECTIVE_HOOKS(FASTMON_DEFINE_COLLECTIVE)
// clang-format on

extern "C" {

FASTMON_EXPORT ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root,
                                      ncclComm_t comm, cudaStream_t stream) {
  return FASTMON_COLLECTIVE(ncclBcast, kBroadcast, buffer, buffer, root, buffer, count, type, root, comm,
                            stream);
}

FASTMON_EXPORT ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                                     ncclComm_t comm, cudaStream_t stream) {
  return FASTMON_COLLECTIVE(ncclSend, kSend, send, nullptr, peer, send, count, type, peer, comm, stream);
}

FASTMON_EXPORT ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer,
                                     ncclComm_t comm, cudaStream_t stream) {
  return FASTMON_COLLECTIVE(ncclRecv, kReceive, nullptr, receive, peer, receive, count, type, peer, comm,
                            stream);
}

FASTMON_EXPORT ncclResult_t ncclGroupStart() {
  const ncclResult_t result = forward(FASTMON_NCCL(ncclGroupStart));
  if (result == ncclSuccess && LibraryCall::wanted()) ++this_thread.group_depth;
  return result;
}

FASTMON_EXPORT ncclResult_t ncclGroupEnd() { return end_group(FASTMON_NCCL(ncclGroupEnd)); }

// Ends a group without running it.
FASTMON_EXPORT ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* estimate) {
  if (LibraryCall::wanted() && leave_group() && this_thread.group != nullptr) this_thread.group->clear();
  return forward(FASTMON_NCCL(ncclGroupSimulateEnd), estimate);
}

FASTMON_EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* place, int size, ncclUniqueId id, int rank) {
  const ncclResult_t result = FASTMON_MEET(ncclCommInitRank, place, size, id, rank);
  return joined(result, place, &id, rank, size, FASTMON_CALLER);
}

FASTMON_EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* place, int size, ncclUniqueId id, int rank,
                                                   ncclConfig_t* config) {
  const ncclResult_t result = FASTMON_MEET(ncclCommInitRankConfig, place, size, id, rank, config);
  return joined(result, place, &id, rank, size, FASTMON_CALLER);
}

FASTMON_EXPORT ncclResult_t ncclCommInitRankScalable(ncclComm_t* place, int size, int rank, int id_count,
                                                     ncclUniqueId* ids, ncclConfig_t* config) {
  const ncclResult_t result =
      FASTMON_MEET(ncclCommInitRankScalable, place, size, rank, id_count, ids, config);
  return joined(result, place, ids, rank, size, FASTMON_CALLER);
}

FASTMON_EXPORT ncclResult_t ncclCommInitAll(ncclComm_t* places, int size, const int* devices) {
  const ncclResult_t result = FASTMON_MEET(ncclCommInitAll, places, size, devices);
  if (result != ncclSuccess || !LibraryCall::wanted()) return result;
  // All members are in this process, so any value that no other process has will do.
  const int64_t unique[] = {getpid(), unix_ns()};
  for (int rank = 0; rank < size; ++rank) {
    add_communicator(places[rank], hash_bytes(unique, sizeof unique), rank, size, ready(result),
                     FASTMON_CALLER);
  }
  return result;
}

FASTMON_EXPORT ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* place,
                                          ncclConfig_t* config) {
  const ncclResult_t result = FASTMON_MEET(ncclCommSplit, parent, color, key, place, config);
  if (accepted(result) && LibraryCall::wanted()) add_split(parent, color, place, ready(result));
  group_has_children = this_thread.group_depth > 0;
  return result;
}

FASTMON_EXPORT ncclResult_t ncclCommShrink(ncclComm_t parent, int* excluded, int count, ncclComm_t* place,
                                           ncclConfig_t* config, int flags) {
  const ncclResult_t result = FASTMON_MEET(ncclCommShrink, parent, excluded, count, place, config, flags);
  if (accepted(result) && LibraryCall::wanted()) add_shrunk(parent, excluded, count, place, ready(result));
  group_has_children = this_thread.group_depth > 0;
  return result;
}

FASTMON_EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  signs.destroyed_unix_ns.store(unix_ns());
  return destroy("ncclCommDestroy", FASTMON_NCCL(ncclCommDestroy), comm);
}

FASTMON_EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  signs.aborted_unix_ns.store(unix_ns());
  return destroy("ncclCommAbort", FASTMON_NCCL(ncclCommAbort), comm);
}

FASTMON_EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const auto real = FASTMON_NCCL(ncclCommGetAsyncError);
  const ncclResult_t result = real != nullptr ? real(comm, error) : ncclSystemError;
  if (result == ncclSuccess && error != nullptr && !accepted(*error)) note_async_error(comm, *error);
  return result;
}

}  // extern "C"
