// The collectives, sends and receives that callers ask for.
#include <algorithm>

#include "nullgpu/nccl/communicator.h"

namespace nullgpu {
namespace {

void resolve_reduction(const ncclComm& comm, Operation& operation) {
  if (operation.reduction < ncclNumOps) return;
  const size_t index = operation.reduction - ncclNumOps;
  require_argument(index < comm.sum_scales.size());
  operation.reduction = ncclSum;
  operation.scale = comm.sum_scales[index];
}

// The sends and receives that make up an all-to-all, a gather or a scatter.
void expand(ncclComm& comm, CUstream stream, const Operation& whole) {
  const auto add = [&](Function function, int peer, size_t block) {
    Operation part = whole;
    part.function = function;
    part.peer = peer;
    part.send =
        function == Function::kSend ? static_cast<const char*>(whole.send) + block * whole.bytes() : nullptr;
    part.receive =
        function == Function::kRecv ? static_cast<char*>(whole.receive) + block * whole.bytes() : nullptr;
    enqueue(comm, stream, part);
  };
  if (whole.count == 0) return;
  const bool is_root = comm.fabric().rank == whole.peer;
  const bool to_all = whole.function == Function::kAlltoAll;
  if (whole.function == Function::kGather) add(Function::kSend, whole.peer, 0);
  for (int peer = 0; peer < comm.fabric().size; ++peer) {
    if (to_all || (is_root && whole.function == Function::kScatter)) add(Function::kSend, peer, peer);
    if (to_all || (is_root && whole.function == Function::kGather)) add(Function::kRecv, peer, peer);
  }
  if (whole.function == Function::kScatter) add(Function::kRecv, whole.peer, 0);
}

ncclResult_t submit(ncclComm_t handle, CUstream stream, Operation operation) {
  ncclComm& comm = ready(handle);
  require_argument(operation.type >= 0 && operation.type < ncclNumTypes && operation.peer >= 0 &&
                   operation.peer < comm.fabric().size);
  resolve_reduction(comm, operation);
  open_group();
  const ncclResult_t added = status_of([&] {
    operation.function >= Function::kAlltoAll ? expand(comm, stream, operation)
                                              : enqueue(comm, stream, operation);
    return ncclSuccess;
  });
  const ncclResult_t launched = close_group();
  return added != ncclSuccess ? added : launched;
}

}  // namespace

namespace api {

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, {Function::kAllReduce, send, receive, count, type, 0, reduction});
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, {Function::kReduceScatter, send, receive, count, type, 0, reduction});
}

ncclResult_t ncclReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, {Function::kReduce, send, receive, count, type, root, reduction});
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, {Function::kAllGather, send, receive, count, type});
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, {Function::kBroadcast, send, receive, count, type, root});
}

// Through the exported symbol, as in NCCL, so that a wrapper of both sees the call twice.
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ::ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* send, void* receive, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return submit(comm, stream, {Function::kAlltoAll, send, receive, count, type});
}

ncclResult_t ncclGather(const void* send, void* receive, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, {Function::kGather, send, receive, count, type, root});
}

ncclResult_t ncclScatter(const void* send, void* receive, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, {Function::kScatter, send, receive, count, type, root});
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(comm, stream, {Function::kSend, send, nullptr, count, type, peer});
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(comm, stream, {Function::kRecv, nullptr, receive, count, type, peer});
}

// A scalar on the device is read now, where NCCL would read it when the collective runs.
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* reduction, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  std::vector<double>& scales = ready(comm).sum_scales;
  require_argument(reduction != nullptr && scalar != nullptr && type < ncclNumTypes);
  std::array<char, sizeof(double)> copy{};
  if (residence == ncclScalarDevice)
    find_driver()->read(copy.data(), std::exchange(scalar, copy.data()), element_bytes(type));
  const double scale = load_element(type, static_cast<const char*>(scalar));
  const auto index = std::ranges::find(scales, scale) - scales.begin();
  if (index == std::ssize(scales)) scales.push_back(scale);
  *reduction = static_cast<ncclRedOp_t>(ncclNumOps + index);
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t reduction, ncclComm_t comm) {
  return comm != nullptr && reduction >= ncclNumOps ? ncclSuccess : ncclInvalidArgument;
}

}  // namespace api
}  // namespace nullgpu
