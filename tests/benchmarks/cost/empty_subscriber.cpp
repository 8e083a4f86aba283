// Asks CUPTI for the same callbacks and activity records as the shim, and does nothing with them. Its cost is
// CUPTI's own, which no profiler can avoid. CUDA_INJECTION64_PATH loads it.
#include <cupti.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "shim/capture/driver_calls.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define CUPTI(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))
#define ONE(name, handler) CUPTI_DRIVER_TRACE_CBID_##name,
#define ASYNC(name, handler) ONE(name, handler) ONE(name##_ptsz, handler)
#define SYNC(name, handler) ONE(name, handler) ONE(name##_ptds, handler)

namespace {

constexpr size_t kBufferBytes = size_t{512} << 10;
constexpr CUpti_CallbackId kCalls[] = {FASTMON_DRIVER_CALLS(ONE, ASYNC, SYNC)};

void* library = nullptr;
std::atomic<size_t> bytes_received{0};
std::mutex mutex;
auto& spare = *new std::vector<uint8_t*>;  // CUPTI's worker outlives static destructors.

void CUPTIAPI ignore(void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {}

void CUPTIAPI lend(uint8_t** buffer, size_t* size, size_t* most_records) {
  const std::lock_guard lock(mutex);
  if (spare.empty()) spare.push_back(new uint8_t[kBufferBytes]);
  *buffer = spare.back();
  spare.pop_back();
  *size = kBufferBytes;
  *most_records = 0;
}

void CUPTIAPI take(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t valid_bytes) {
  const std::lock_guard lock(mutex);
  bytes_received += valid_bytes;
  spare.push_back(buffer);
}

}  // namespace

// The bytes of activity records since the last call, which show that it is attached.
EXPORT size_t take_activity_bytes() {
  if (library != nullptr) CUPTI(cuptiActivityFlushAll)(0);
  return bytes_received.exchange(0);
}

EXPORT int InitializeInjection() {
  for (const char* soname : {"libcupti.so.13", "libcupti.so.12"}) {
    if (library == nullptr) library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
  }
  CUpti_SubscriberHandle subscriber = nullptr;
  if (library == nullptr || CUPTI(cuptiSubscribe)(&subscriber, ignore, nullptr) != CUPTI_SUCCESS) return 0;
  for (const CUpti_CallbackId id : kCalls)
    CUPTI(cuptiEnableCallback)(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id);
  CUPTI(cuptiActivityRegisterCallbacks)(lend, take);
  for (const CUpti_ActivityKind kind : {FASTMON_ACTIVITY_KINDS}) CUPTI(cuptiActivityEnable)(kind);
  return 1;
}
