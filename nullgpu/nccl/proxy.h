// A communicator's thread, which plays its kernels: when a stream reaches one, the thread meets the peers and
// then tells the driver when the kernel ends. So a collective stalls its stream, and never its caller.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "nullgpu/common/private_api.h"
#include "nullgpu/nccl/fabric.h"

namespace nullgpu {

class Proxy : public std::enable_shared_from_this<Proxy> {
 public:
  Proxy(SegmentId id, int rank, int size) : fabric(make_fabric(id, rank, size)) {}

  // Told the start and end of each execution of a kernel, on the proxy's thread.
  using Observer = std::function<void(int64_t start_ns, int64_t end_ns)>;

  // The operations are all collectives, or all sends and receives.
  std::shared_ptr<Rendezvous> make_kernel(std::vector<Operation> operations, Observer observer);

  // One whose connection breaks: it never meets its peers, sets `error`, and ends only when aborted.
  std::shared_ptr<Rendezvous> make_broken_kernel();
  void abort();

  // Lets the thread end whenever it is idle.
  void retire();

  const std::unique_ptr<Fabric> fabric;
  std::atomic<ncclResult_t> error = ncclSuccess;

 private:
  class Kernel;

  struct Execution {
    std::shared_ptr<const Kernel> kernel;
    CUstream stream;
    int64_t start_ns;
  };

  void enqueue(Execution execution);
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Execution> executions_;
  bool serving_ = false;
  bool retired_ = false;
  std::atomic<bool> aborted_ = false;
};

}  // namespace nullgpu
