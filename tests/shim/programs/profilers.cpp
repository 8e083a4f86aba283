// Programs that use CUPTI themselves.
#include <cupti.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "tests/shim/programs/scenario.h"

namespace {

// Like the processor's counter, it has a rate and an origin of its own.
uint64_t ticks() {
  return 3 * static_cast<uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count());
}

// Uses the activity API as Kineto does, which drops the records that lie outside its session.
class Recorder {
 public:
  static void set_up() {
    CHECK(cuptiActivityRegisterTimestampCallback(ticks));
    CHECK(cuptiActivityRegisterCallbacks(lend, take));
  }

  static void start() {
    started_ = ticks();
    for (const CUpti_ActivityKind kind : kKinds) CHECK(cuptiActivityEnable(kind));
  }

  static void stop() {
    CHECK(cuCtxSynchronize());
    for (const CUpti_ActivityKind kind : kKinds) CHECK(cuptiActivityDisable(kind));
  }

  static bool has_buffers_out() {
    const std::lock_guard lock(mutex_);
    return !lent_.empty();
  }

  static int collect() {
    CHECK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    const std::lock_guard lock(mutex_);
    CHECK(lent_.size());
    return kernels_.exchange(0);
  }

 private:
  static constexpr CUpti_ActivityKind kKinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                                  CUPTI_ACTIVITY_KIND_DRIVER};

  static void lend(uint8_t** buffer, size_t* size, size_t* most_records) {
    const std::lock_guard lock(mutex_);
    *size = 4096;
    *buffer = new uint8_t[*size];
    lent_.insert(*buffer);
    *most_records = 0;
  }

  static void take(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t valid) {
    for (CUpti_Activity* record = nullptr;
         cuptiActivityGetNextRecord(buffer, valid, &record) == CUPTI_SUCCESS;) {
      if (record->kind != kKinds[0]) continue;
      const auto& kernel = *reinterpret_cast<CUpti_ActivityKernel10*>(record);
      kernels_ += kernel.start >= started_ && kernel.end <= ticks() ? 1 : 0;
    }
    const std::lock_guard lock(mutex_);
    if (lent_.erase(buffer) == 0) std::puts("got a buffer that is not the profiler's");
    delete[] buffer;
  }

  static inline std::mutex mutex_;
  static inline std::set<uint8_t*> lent_;
  static inline std::atomic<uint64_t> started_;
  static inline std::atomic<int> kernels_;
};

void launch(const Gpu& gpu, unsigned count) {
  for (unsigned i = 0; i < count; ++i) gpu.launch(nullptr, count);
}

thread_local int callbacks = 0;

// It keeps a value from each call's entry to its exit, in the place that CUPTI has for that.
void count_callback(void*, CUpti_CallbackDomain, CUpti_CallbackId, const void* data) {
  const auto& call = *static_cast<const CUpti_CallbackData*>(data);
  if (call.callbackSite == CUPTI_API_ENTER) *call.correlationData = call.correlationId;
  callbacks += *call.correlationData == call.correlationId ? 1 : 0;
}

}  // namespace

// Two sessions, with 40 and 41 launches. With 1, the profiler sets itself up only once. With 2, it ends each
// by cuptiFinalize alone. With 3, it enables a kind of record that the shim does not know.
SCENARIO(records_activity) {
  const Gpu gpu;
  launch(gpu, 3);
  CHECK(cuCtxSynchronize());
  for (unsigned session = 0; session < 2; ++session) {
    if (session == 0 || number != 1) Recorder::set_up();
    if (number == 3) CHECK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MARKER));
    Recorder::start();
    launch(gpu, 40 + session);
    if (number == 2) {
      CHECK(cuCtxSynchronize());
      CHECK(cuptiFinalize());
    } else {
      Recorder::stop();
      // The records stay the profiler's for as long as it takes to ask for them.
      usleep(100'000);
    }
    std::printf("the session had %d kernels\n", Recorder::collect());
    if (number == 3) CHECK(cuptiActivityDisable(CUPTI_ACTIVITY_KIND_MARKER));
    wait_for_test();
    launch(gpu, 4 + session);
    CHECK(cuCtxSynchronize());
  }
}

// Older releases of Kineto give up on the GPU's records if they find no buffer out.
SCENARIO(collects_late) {
  const Gpu gpu;
  launch(gpu, 1);
  Recorder::set_up();
  Recorder::start();
  launch(gpu, 2);
  Recorder::stop();
  usleep(1'300'000);
  std::printf("the session had %d kernels\n", Recorder::has_buffers_out() ? Recorder::collect() : 0);
}

SCENARIO(profiles_while_busy) {
  const Gpu gpu;
  CUstream stream = Gpu::new_stream();
  const std::jthread busy([&](const std::stop_token& stop) {
    gpu.use();
    while (!stop.stop_requested()) gpu.launch(stream), usleep(100);
  });
  for (int session = 0; session < 12; ++session) {
    Recorder::set_up();
    Recorder::start();
    launch(gpu, 20);
    Recorder::stop();
    CHECK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    usleep(static_cast<useconds_t>(session) * 5000);
  }
}

// The profiler's exit handler runs after the shim's.
SCENARIO(profiles_to_the_end) {
  static const Gpu* gpu = nullptr;
  CHECK(cuInit(0));
  Recorder::set_up();
  Recorder::start();
  std::atexit([] {
    launch(*gpu, 2);
    Recorder::stop();
    std::printf("the session had %d kernels\n", Recorder::collect());
  });
  gpu = new Gpu;
  launch(*gpu, 3);
}

// With 1, the program's own profiler is there before CUDA starts. With 2, it asks for what only a later CUPTI
// has.
SCENARIO(subscribes) {
  CUpti_SubscriberHandle subscriber = nullptr, second = nullptr;
  struct {
    CUpti_SubscriberParams known{.structSize = sizeof known + 8};
    uint64_t later = 1;
  } parameters;
  const auto subscribe = [&] {
    CHECK(number == 2 ? cuptiSubscribe_v2(&subscriber, count_callback, nullptr, &parameters.known)
                      : cuptiSubscribe(&subscriber, count_callback, nullptr));
  };
  if (number == 1) subscribe();
  const Gpu gpu;
  gpu.multiply(8, 8, 8);
  if (number != 1) subscribe();
  std::printf("a second subscriber got %d\n", cuptiSubscribe(&second, count_callback, nullptr));

  const auto work = [&] {
    launch(gpu, 5);
    CHECK(cuCtxSynchronize());
    std::printf("%d callbacks\n", std::exchange(callbacks, 0));
  };
  CHECK(cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API));
  work();
  CHECK(cuptiEnableAllDomains(0, subscriber));
  work();
  for (const uint32_t on : {1, 0}) {
    CHECK(cuptiEnableCallback(on, subscriber, CUPTI_CB_DOMAIN_DRIVER_API,
                              CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
    work();
  }
  CHECK(cuptiEnableAllDomains(1, subscriber));
  CHECK(cuptiUnsubscribe(subscriber));
  work();
}
