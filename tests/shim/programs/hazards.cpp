// Things that jobs do which a preloaded library could get in the way of.
#include <cupti.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "tests/shim/programs/scenario.h"

namespace {

thread_local long allocations = 0;

// Lets the test look at the trace, or tamper with it, before the program goes on.
void wait_for_test() {
  std::puts("waiting");
  std::getchar();
}

void report_end_of(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  std::printf("child ended with %d\n", status);
}

}  // namespace

extern "C" void* __libc_malloc(size_t bytes);

extern "C" __attribute__((visibility("default"))) void* malloc(size_t bytes) noexcept {
  ++allocations;
  return __libc_malloc(bytes);
}

SCENARIO(counts_allocations) {
  const Gpu gpu;
  for (int round = 0; round < 2; ++round) {
    allocations = 0;
    for (int i = 0; i < number; ++i) {
      gpu.launch();
      gpu.multiply(8, 16, 32);
      CHECK(cuCtxSynchronize());
    }
  }
  std::printf("%ld allocations\n", allocations);
}

SCENARIO(only_initialises) { CHECK(cuInit(0)); }

SCENARIO(launches) {
  const Gpu gpu;
  for (int i = 0; i < number; ++i) gpu.launch();
  gpu.multiply(8, 16, 32);
  CHECK(cuCtxSynchronize());
}

SCENARIO(pauses) {
  const Gpu gpu;
  for (int i = 0; i <= number; ++i) gpu.launch();
  CHECK(cuCtxSynchronize());
  wait_for_test();
  gpu.launch();
}

SCENARIO(forks) {
  const Gpu gpu;
  for (int i = 0; i < 20; ++i) {
    gpu.launch();
    const pid_t child = fork();
    if (child == 0 && i % 2 == 0) std::exit(3);
    if (child == 0) execlp("true", "true", nullptr);
    report_end_of(child);
  }
}

SCENARIO(forks_before_cuda) {
  for (int i = 0; i < 2; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      Gpu(i).launch();
      std::exit(0);
    }
    report_end_of(child);
  }
}

// More threads in all than the shim has buffers.
SCENARIO(threads_come_and_go) {
  const Gpu gpu;
  for (int wave = 0; wave < 100; ++wave) {
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        gpu.use();
        gpu.launch();
        CHECK(cuMemFree(Gpu::allocate(4096)));
      });
    }
    usleep(2000);
  }
}

SCENARIO(calls_during_exit) {
  static const Gpu* gpu = nullptr;
  static constexpr auto kLateWork = [] {
    gpu->launch();
    gpu->multiply(8, 8, 8);
    std::puts("late work ran");
  };
  std::atexit(kLateWork);
  gpu = new Gpu;
  std::atexit(kLateWork);
}

SCENARIO(closes_descriptors) {
  const Gpu gpu;
  gpu.launch();
  wait_for_test();
  closefrom(3);
  std::vector<int> files(16);
  for (int& file : files) file = open("own-file", O_WRONLY | O_CREAT | O_APPEND, 0600);
  gpu.launch();
  wait_for_test();
  struct stat own {};
  fstat(files[0], &own);
  std::printf("own file holds %ld bytes\n", own.st_size);
}

// The signal is blocked on the only thread of the program, so it must wait there.
SCENARIO(handles_signals) {
  sigset_t user;
  sigemptyset(&user);
  sigaddset(&user, SIGUSR1);
  const Gpu gpu;
  sigprocmask(SIG_BLOCK, &user, nullptr);
  kill(getpid(), SIGUSR1);
  usleep(50'000);
  std::printf("got signal %d\n", sigwaitinfo(&user, nullptr));
}

SCENARIO(fills_disk) {
  const rlimit small{20'000, 20'000};
  setrlimit(RLIMIT_FSIZE, &small);
  const Gpu gpu;
  for (int i = 0; i < 2000; ++i) gpu.launch();
}

SCENARIO(keeps_errno) {
  const Gpu gpu;
  errno = EDOM;
  gpu.launch();
  gpu.multiply(8, 8, 8);
  std::printf("errno is %d\n", errno);
}

// With 1, the program's own profiler is there before CUDA starts.
SCENARIO(profiles_itself) {
  static int launches_seen = 0;
  const auto subscribe = [] {
    CUpti_SubscriberHandle subscriber = nullptr;
    CHECK(cuptiSubscribe(
        &subscriber, [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) { ++launches_seen; },
        nullptr));
    CHECK(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API,
                              CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
  };
  if (number == 1) subscribe();
  const Gpu gpu;
  gpu.multiply(8, 8, 8);
  CHECK(cuCtxSynchronize());
  if (number == 0) subscribe();
  launches_seen = 0;
  for (int i = 0; i < 5; ++i) gpu.launch();
  std::printf("own profiler had %d callbacks\n", launches_seen);
}
