// Making, splitting, querying and ending communicators.
#include <algorithm>
#include <cstring>

#include "nullgpu/nccl/communicator.h"

namespace nullgpu {
namespace {

constexpr int64_t kPollNs = 1'000'000;

template <class Out, class Value>
ncclResult_t give(Out* out, Value value) {
  return answer(out, value, ncclInvalidArgument);
}

bool is_blocking(const ncclConfig_t* config, bool otherwise) {
  if (const char* variable = std::getenv("NCCL_COMM_BLOCKING")) return *variable != '0';
  return config != nullptr && config->blocking != NCCL_CONFIG_UNDEF_INT ? config->blocking != 0 : otherwise;
}

std::string name_in(const ncclConfig_t* config) {
  const bool has_name =
      config != nullptr && config->size >= offsetof(ncclConfig_t, commName) + sizeof config->commName;
  return has_name && config->commName != nullptr ? config->commName : "";
}

void join(ncclComm& comm, const std::string& name) {
  comm.fabric().join();
  check(DRIVER(cuEventCreate)(&comm.last_kernel, CU_EVENT_DISABLE_TIMING));
  comm.profiler = Profiler::open(name.empty() ? nullptr : name.c_str(), comm.fabric());
}

ncclComm* split(ncclComm& parent, int color, int key, bool blocking, const std::string& name) {
  Fabric& fabric = parent.fabric();
  const std::vector<Fabric::Message> choices = fabric.all_gather({color, key});
  std::vector<int> members;
  for (int rank = 0; rank < fabric.size && color != NCCL_SPLIT_NOCOLOR; ++rank) {
    if (choices[rank][0] == color) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return choices[rank][1]; });
  const bool leads = !members.empty() && members.front() == fabric.rank;
  const auto ids =
      fabric.all_gather(leads ? std::bit_cast<Fabric::Message>(create_segment()) : Fabric::Message{});
  if (members.empty()) return nullptr;
  const auto rank = static_cast<int>(std::ranges::find(members, fabric.rank) - members.begin());
  auto proxy = std::make_shared<Proxy>(std::bit_cast<SegmentId>(ids[members.front()]), rank, members.size());
  auto* child = new ncclComm{parent.context, blocking, std::move(proxy)};
  join(*child, name);
  return child;
}

void wait_until_settled(const ncclComm& comm) {
  while (comm.state == ncclInProgress) sleep_until(now_ns() + kPollNs);
}

// At exit the driver may already refuse calls, which is no reason to fail.
void wait_for_kernels(const ncclComm& comm) {
  if (comm.last_kernel != nullptr) DRIVER(cuEventSynchronize)(comm.last_kernel);
}

}  // namespace

ncclComm& ready(ncclComm_t comm) {
  require_argument(comm != nullptr && comm->state != ncclInProgress);
  require(comm->state == ncclSuccess, comm->state);
  return *comm;
}

namespace api {

ncclResult_t ncclGetVersion(int* version) { return give(version, NCCL_VERSION_CODE); }

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array kTexts{
      "no error",         "unhandled cuda error", "unhandled system error", "internal error",
      "invalid argument", "invalid usage",        "remote process exited",  "NCCL operation in progress"};
  return result < kTexts.size() ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  require_argument(id != nullptr);
  const SegmentId segment = create_segment();
  *id = {};
  std::memcpy(id->internal, &segment, sizeof segment);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  require_argument(result != nullptr && rank >= 0 && rank < size);
  check(ensure_context());
  SegmentId segment{};
  std::memcpy(&segment, id.internal, sizeof segment);
  auto proxy = std::make_shared<Proxy>(segment, rank, size);
  auto* comm = *result =
      new ncclComm{find_driver()->current_context(), is_blocking(config, true), std::move(proxy)};
  return defer(*comm, [comm, name = name_in(config)] { join(*comm, name); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank) {
  return api::ncclCommInitRankConfig(result, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* result, int size, int rank, int id_count, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  require_argument(id_count > 0 && ids != nullptr);
  return api::ncclCommInitRankConfig(result, size, ids[0], rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* results, int size, const int* devices) {
  check(ensure_context());
  std::vector<CUcontext> contexts(std::max(size, 0));
  for (int rank = 0; rank < size; ++rank) {
    require_argument(DRIVER(cuDevicePrimaryCtxRetain)(
                         &contexts[rank], devices != nullptr ? devices[rank] : rank) == CUDA_SUCCESS);
  }
  const SegmentId segment = create_segment();
  for (int rank = 0; rank < size; ++rank) {
    results[rank] = new ncclComm{contexts[rank], true, std::make_shared<Proxy>(segment, rank, size)};
  }
  open_group();
  for (int rank = 0; rank < size; ++rank) defer(*results[rank], [comm = results[rank]] { join(*comm, ""); });
  return close_group();
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* result, ncclConfig_t* config) {
  ncclComm& parent = ready(comm);
  require_argument(result != nullptr);
  *result = nullptr;
  return defer(parent, [=, blocking = is_blocking(config, parent.blocking), name = name_in(config)] {
    *result = split(*comm, color, key, blocking, name);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return defer(ready(comm), [comm] { wait_for_kernels(*comm); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  wait_until_settled(*comm);
  wait_for_kernels(*comm);
  if (comm->last_kernel != nullptr) DRIVER(cuEventDestroy)(comm->last_kernel);
  comm->proxy->retire();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  comm->proxy->abort();
  wait_until_settled(*comm);
  // Its kernels may wait behind another communicator's, which the caller has yet to abort.
  if (comm->last_kernel != nullptr) DRIVER(cuEventDestroy)(std::exchange(comm->last_kernel, nullptr));
  return api::ncclCommDestroy(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  require_argument(comm != nullptr);
  return give(state, comm->state != ncclSuccess ? comm->state.load() : comm->proxy->error.load());
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return give(size, ready(comm).fabric().size); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return give(rank, ready(comm).fabric().rank); }
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return give(device, ready(comm).context->device);
}

// Registering a buffer only makes the real transfers faster.
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t, void** handle) {
  return comm != nullptr ? give(handle, buffer) : ncclInvalidArgument;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void*) {
  return comm != nullptr ? ncclSuccess : ncclInvalidArgument;
}

// Through virtual memory management, as in NCCL.
ncclResult_t ncclMemAlloc(void** pointer, size_t bytes) {
  check(ensure_context());
  const CUmemAllocationProp properties{
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .location = {CU_MEM_LOCATION_TYPE_DEVICE, find_driver()->current_context()->device}};
  size_t granularity = 0;
  check(
      DRIVER(cuMemGetAllocationGranularity)(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  bytes = round_up(bytes, granularity);
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  check(DRIVER(cuMemCreate)(&handle, bytes, &properties, 0));
  check(DRIVER(cuMemAddressReserve)(&address, bytes, granularity, 0, 0));
  check(DRIVER(cuMemMap)(address, bytes, 0, handle, 0));
  check(DRIVER(cuMemRelease)(handle));
  return give(pointer, reinterpret_cast<void*>(address));
}

ncclResult_t ncclMemFree(void* pointer) {
  size_t bytes = 0;
  check(DRIVER(cuMemGetAddressRange)(nullptr, &bytes, to_address(pointer)));
  check(DRIVER(cuMemUnmap)(to_address(pointer), bytes));
  check(DRIVER(cuMemAddressFree)(to_address(pointer), bytes));
  return ncclSuccess;
}

}  // namespace api
}  // namespace nullgpu
