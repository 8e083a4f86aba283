// `steady_job train`: a small trainer whose batches differ in length at every step. It takes orders on stdin,
// and answers each with its steps so far and its resident memory in KiB.
//
//   steps N     That many steps.
//   stall MS    One step whose backward pass waits so long.
//   begin 1     A step's forward pass, and no more.
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <iostream>

#include <string>
#include <thread>

#include "tests/benchmarks/cost/pretend_c10.h"
#include "tests/shim/programs/scenario.h"

namespace {

constexpr int kLayers = 4, kWidth = 256;
constexpr int64_t kActivationBytes = 1 << 20;

long resident_kib() {
  long size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * getpagesize() / 1024;
}

class SteadyJob {
 public:
  SteadyJob() {
    sem_init(&asked_, 0, 0);
    sem_init(&done_, 0, 0);
    CUmodule module = nullptr;
    CHECK(cuModuleLoadData(&module, ".version 8.0\n.entry adamw_kernel(.param .u64 weights) {}"));
    CHECK(cuModuleGetFunction(&adam_, module, "adamw_kernel"));
    std::thread([this] { serve_backward(); }).detach();
  }

  void forward() {
    tokens_ = 64 + steps * 37 % 1009;
    for (int layer = 0; layer < kLayers; ++layer) {
      report(layer, kActivationBytes);
      gpu_.multiply(kWidth, tokens_, kWidth);
      gpu_.launch();
    }
  }

  void step(int stall_ms = 0) {
    forward();
    stall_ms_ = stall_ms;
    sem_post(&asked_);
    sem_wait(&done_);
    void* arguments[] = {&gpu_.first};
    CHECK(cuLaunchKernel(adam_, 1, 1, 1, 32, 1, 1, 0, nullptr, arguments, nullptr));
    ++steps;
    usleep(200);  // Lets the writer keep up on a busy machine.
  }

  int steps = 0;

 private:
  void report(int layer, int64_t bytes) {
    allocated_ += bytes;
    c10::reportMemoryUsageToProfiler(as(gpu_.second + layer * kActivationBytes), bytes, allocated_, 1 << 26,
                                     {.type = 1, .index = 0});
  }

  void multiply(cublasOperation_t form, int n, int k) const {
    const float one = 1;
    CHECK(cublasSgemm(gpu_.blas, CUBLAS_OP_N, form, kWidth, n, k, &one, as(gpu_.first), kWidth,
                      as(gpu_.second), kWidth, &one, as(gpu_.second + (1 << 25)), kWidth));
  }

  void serve_backward() {
    pthread_setname_np(pthread_self(), "pt_autograd_0");
    gpu_.use();
    for (;; sem_post(&done_)) {
      sem_wait(&asked_);
      for (int layer = kLayers - 1; layer >= 0; --layer) {
        multiply(CUBLAS_OP_N, tokens_, kWidth);
        if (layer == 0 && stall_ms_ > 0) usleep(1000 * stall_ms_);
        multiply(CUBLAS_OP_T, kWidth, tokens_);
        report(layer, -kActivationBytes);
      }
    }
  }

  Gpu gpu_;
  CUfunction adam_ = nullptr;
  sem_t asked_{}, done_{};
  int tokens_ = 0, stall_ms_ = 0;
  int64_t allocated_ = 0;
};

}  // namespace

SCENARIO(train) {
  static auto& job = *new SteadyJob;  // Its thread never ends.
  std::string order;
  for (int count = 0; std::cin >> order >> count;) {
    for (int step = 0; order == "steps" && step < count; ++step) job.step();
    if (order == "stall") job.step(count);
    if (order == "begin") job.forward();
    std::printf("%d %ld\n", job.steps, resident_kib());
  }
}
