#include "nullgpu/nccl/proxy.h"

#include <thread>

#include "nullgpu/common/driver_client.h"

namespace nullgpu {

class Proxy::Kernel final : public Rendezvous, public std::enable_shared_from_this<Kernel> {
 public:
  Kernel(std::shared_ptr<Proxy> proxy, std::vector<Operation> operations, Observer observer)
      : proxy_(std::move(proxy)), operations_(std::move(operations)), observer_(std::move(observer)) {}

  void begin(CUstream stream, int64_t start_ns) override {
    proxy_->enqueue({shared_from_this(), stream, start_ns});
  }

  int64_t run(int64_t start_ns) const {
    if (operations_.empty()) {
      sleep_until(start_ns);
      proxy_->error = ncclRemoteError;
      proxy_->aborted_.wait(false);
      return now_ns();
    }
    int64_t end_ns = start_ns;
    if (operations_.front().is_point_to_point()) {
      end_ns = proxy_->fabric->run_transfers(operations_, start_ns);
    } else {
      for (const Operation& operation : operations_)
        end_ns = proxy_->fabric->run_collective(operation, end_ns);
    }
    if (observer_) observer_(start_ns, end_ns);
    return end_ns;
  }

 private:
  std::shared_ptr<Proxy> proxy_;
  std::vector<Operation> operations_;
  Observer observer_;
};

std::shared_ptr<Rendezvous> Proxy::make_kernel(std::vector<Operation> operations, Observer observer) {
  return std::make_shared<Kernel>(shared_from_this(), std::move(operations), std::move(observer));
}

std::shared_ptr<Rendezvous> Proxy::make_broken_kernel() { return make_kernel({}, nullptr); }

void Proxy::abort() {
  fabric->abort();
  aborted_ = true;
  aborted_.notify_all();
}

void Proxy::retire() {
  const std::lock_guard lock(mutex_);
  retired_ = true;
  changed_.notify_one();
}

void Proxy::enqueue(Execution execution) {
  const std::lock_guard lock(mutex_);
  executions_.push_back(std::move(execution));
  if (!std::exchange(serving_, true)) std::thread([self = shared_from_this()] { self->serve(); }).detach();
  changed_.notify_one();
}

void Proxy::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return retired_ || !executions_.empty(); });
    if (executions_.empty()) {
      serving_ = false;
      return;
    }
    const Execution execution = std::move(executions_.front());
    executions_.pop_front();
    lock.unlock();
    find_driver()->finish(execution.stream, execution.kernel->run(execution.start_ns));
  }
}

}  // namespace nullgpu
