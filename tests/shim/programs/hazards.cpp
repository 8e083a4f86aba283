// Things that jobs do which a preloaded library could get in the way of.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cfenv>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "tests/shim/programs/scenario.h"

namespace {

void report_end_of(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  std::printf("child ended with %d\n", status);
}

}  // namespace

SCENARIO(counts_allocations) {
  const auto take_allocation_count =
      reinterpret_cast<long (*)()>(dlsym(RTLD_DEFAULT, "take_allocation_count"));
  const Gpu gpu;
  for (int round = 0; round < 2; ++round) {
    take_allocation_count();
    for (int i = 0; i < number; ++i) {
      gpu.launch();
      gpu.multiply(8, 16, 32);
      CHECK(cuCtxSynchronize());
    }
  }
  std::printf("%ld allocations\n", take_allocation_count());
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
  static std::vector<int> files(900);
  // It runs after the shim has closed its files.
  std::atexit([] {
    for (const int file : files) CHECK(pwrite(file, "written last", 12, 0) != 12);
  });
  const Gpu gpu;
  gpu.launch();
  wait_for_test();
  const rlimit usual{1024, 1024};
  setrlimit(RLIMIT_NOFILE, &usual);
  closefrom(3);
  // Whichever numbers the shim had, they are now the program's.
  for (int& file : files) file = open("own-file", O_WRONLY | O_CREAT | O_TRUNC, 0600);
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
  gpu.launch();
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

// Each timer tick interrupts the launches, and each fault is the program's own to recover from.
SCENARIO(keeps_its_handlers) {
  static sigjmp_buf recovery;
  std::signal(SIGSEGV, [](int) { siglongjmp(recovery, 1); });
  std::signal(SIGALRM, [](int) {});
  const Gpu gpu;
  const itimerval often{{0, 200}, {0, 200}}, never{};
  setitimer(ITIMER_REAL, &often, nullptr);
  for (int i = 0; i < 3000; ++i) gpu.launch();
  setitimer(ITIMER_REAL, &never, nullptr);
  if (sigsetjmp(recovery, 1) == 0) *as<volatile int>(gpu.first) = 1;

  sigset_t blocked;
  sigprocmask(SIG_BLOCK, nullptr, &blocked);
  for (int signal = 1; signal < SIGSYS; ++signal) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    std::printf("%d%d ", action.sa_handler != SIG_DFL, sigismember(&blocked, signal));
  }
}

SCENARIO(exits_from_a_handler) {
  std::signal(SIGTERM, [](int) { std::exit(0); });  // NOLINT(bugprone-signal-handler): jobs do so.
  const Gpu gpu;
  gpu.launch();
  std::raise(SIGTERM);
}

// Ends without exit handlers: by _exit, or by the signal of that number.
SCENARIO(dies) {
  const Gpu gpu;
  gpu.launch();
  wait_for_test();
  if (number == 0) _exit(7);
  std::raise(number);
}

// The next program tells which descriptors it was left.
SCENARIO(execs) {
  for (int descriptor = 3; number == 1 && descriptor < 1024; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) >= 0) std::printf("inherited %d\n", descriptor);
  }
  const Gpu gpu;
  gpu.launch();
  if (number == 1) return;
  wait_for_test();
  execl("/proc/self/exe", "scenario", "execs", "1", nullptr);
}

// Other threads may hold any lock at the moment of a fork.
SCENARIO(forks_while_busy) {
  const Gpu gpu;
  const std::jthread busy([&](const std::stop_token& stop) {
    gpu.use();
    while (!stop.stop_requested()) {
      const Gpu another;
      another.launch();
      CHECK(cuMemFree(another.first));
      CHECK(cuMemFree(another.second));
      usleep(3000);
    }
  });
  for (int i = 0; i < 30; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      const time_t now = std::time(nullptr);
      tm local{};
      localtime_r(&now, &local);
      dlclose(dlopen("libm.so.6", RTLD_NOW));
      std::exit(cuInit(0));
    }
    report_end_of(child);
  }
}

SCENARIO(exits_while_busy) {
  static const Gpu* const gpu = new Gpu;
  static std::atomic<int> launches{0};
  for (int i = 0; i < 2; ++i) {
    std::thread([] {
      gpu->use();
      for (;; ++launches) gpu->launch(), gpu->multiply(8, 8, 8), usleep(50);
    }).detach();
  }
  while (launches < 100) usleep(1000);
}

SCENARIO(has_a_small_stack) {
  const Gpu gpu;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{32} << 10);
  pthread_t thread{};
  const auto work = [](void* argument) -> void* {
    const Gpu& its = *static_cast<const Gpu*>(argument);
    its.use();
    its.multiply(8, 8, 8);
    its.launch();
    return nullptr;
  };
  CHECK(pthread_create(&thread, &attributes, work, const_cast<Gpu*>(&gpu)));
  pthread_join(thread, nullptr);
}

// A thread inherits the traps of the one that starts it.
SCENARIO(changes_its_surroundings) {
  CHECK(cuInit(0));
  feenableexcept(FE_DIVBYZERO | FE_INVALID | FE_OVERFLOW);
  std::fesetround(FE_TOWARDZERO);
  umask(0);
  mkdir("elsewhere", 0700);
  CHECK(chdir("elsewhere"));
  const Gpu gpu;
  for (int i = 0; i < 200; ++i) {
    setenv(("VARIABLE_" + std::to_string(i)).c_str(), "1", 1);
    gpu.multiply(8, 8, 8);
    gpu.launch();
    CHECK(cuCtxSynchronize());
  }
  clearenv();
}

// So many more megabytes of address space, after which the program needs none.
SCENARIO(lacks_memory) {
  CHECK(cuInit(0));
  CUcontext context = nullptr;
  CHECK(cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(cuCtxSetCurrent(context));
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlim_t bytes = pages * static_cast<rlim_t>(getpagesize()) + (static_cast<rlim_t>(number) << 20);
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_AS, &limit);
  CUdeviceptr address = 0;
  std::printf("huge request gave %d\n", cuMemAlloc(&address, size_t{1} << 40));
}

// With 1, stderr is redirected on purpose. Otherwise the program's results get its number by chance.
SCENARIO(replaces_stderr) {
  if (number == 0) close(STDERR_FILENO);
  const int file = open("own-file", O_WRONLY | O_CREAT, 0600);
  if (number == 1) dup2(file, STDERR_FILENO);
  Gpu().launch();
}

// As the driver and NCCL may, once they are done with their plugins.
SCENARIO(unloads_the_shim) {
  const Gpu gpu;
  gpu.launch();
  const char* path = std::getenv("CUDA_INJECTION64_PATH");
  void* library = path != nullptr ? dlopen(path, RTLD_NOW) : nullptr;
  for (int i = 0; library != nullptr && i < 2; ++i) dlclose(library);
  gpu.launch();
}

SCENARIO(handles_secrets) {
  const Gpu gpu;
  const char secret[] = "tensor-contents-hunter2";
  for (int i = 0; i < number; ++i) {
    CHECK(cuMemcpyHtoD(gpu.first, secret, sizeof secret));
    CHECK(cuMemsetD32(gpu.second, 0x5ec2e75e, 16));
    gpu.multiply(64, 64, 64);
    gpu.launch();
    CHECK(cuCtxSynchronize());
  }
  wait_for_test();
}
