// A communicator, and the group of calls that a thread has open.
#pragma once

#include <functional>
#include <string>

#include "nullgpu/common/driver_client.h"
#include "nullgpu/nccl/profiler.h"

struct ncclComm {
  CUcontext context;
  bool blocking;
  std::shared_ptr<nullgpu::Proxy> proxy;
  std::shared_ptr<nullgpu::Profiler> profiler = nullptr;
  std::atomic<ncclResult_t> state = ncclSuccess;
  CUevent last_kernel = nullptr;        // A communicator's kernels run in order, whatever their streams.
  std::vector<double> sum_scales = {};  // Of the reductions that the user has made.
  bool has_buffers = false;

  nullgpu::Fabric& fabric() const { return *proxy->fabric; }
};

namespace nullgpu {

inline void require_argument(bool condition) { require(condition, ncclInvalidArgument); }
inline void check(CUresult status) { require(status == CUDA_SUCCESS, ncclUnhandledCudaError); }

// Fails if the communicator is null, or still busy with a call that returned ncclInProgress.
ncclComm& ready(ncclComm_t comm);

// Runs work that waits for other ranks: at the end of the open group, or now if there is none. For a
// non-blocking communicator it runs on another thread, and the result is ncclInProgress.
ncclResult_t defer(ncclComm& comm, std::function<void()> work);

// Adds an operation to the open group, which must exist.
void enqueue(ncclComm& comm, CUstream stream, Operation operation);

void open_group();
ncclResult_t close_group();

}  // namespace nullgpu
