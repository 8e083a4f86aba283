// Asks CUPTI for the same callbacks and activity records as the shim, and does nothing with them. Its cost is
// CUPTI's own, which no profiler can avoid. CUDA_INJECTION64_PATH loads it.
//
// BENCHMARK_MODE can name another choice: `callbacks` has no records, `device_buffers` keeps them in device
// memory, and `whole_graphs` has one record for a graph's launch in place of one for each node.
#include <cupti.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string_view>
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
CUptiResult status = CUPTI_ERROR_NOT_INITIALIZED;
bool has_records = false;
std::atomic<bool> called_back{false};
std::atomic<size_t> bytes_received{0};
std::mutex mutex;
auto& spare = *new std::vector<uint8_t*>;  // CUPTI's worker outlives static destructors.

void CUPTIAPI ignore(void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {
  if (!called_back.load(std::memory_order_relaxed)) called_back = true;
}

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

CUptiResult subscribe(std::string_view mode) {
  CUpti_SubscriberHandle subscriber = nullptr;
  CUptiResult result = CUPTI(cuptiSubscribe)(&subscriber, ignore, nullptr);
  if (result != CUPTI_SUCCESS) return result;
  for (const CUpti_CallbackId id : kCalls)
    CUPTI(cuptiEnableCallback)(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id);
  if (mode == "callbacks") return result;

  uint8_t pinned = mode == "device_buffers" ? 0 : 1;
  size_t size = sizeof pinned;
  result =
      CUPTI(cuptiActivitySetAttribute)(CUPTI_ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED, &size, &pinned);
  if (result != CUPTI_SUCCESS) return result;
  CUPTI(cuptiActivityRegisterCallbacks)(lend, take);
  has_records = true;
  for (const CUpti_ActivityKind kind : {FASTMON_ACTIVITY_KINDS}) CUPTI(cuptiActivityEnable)(kind);
  return mode == "whole_graphs" ? CUPTI(cuptiActivityEnable)(CUPTI_ACTIVITY_KIND_GRAPH_TRACE) : result;
}

}  // namespace

// These three show that it does what was asked. The last two tell of the time since their last call.
EXPORT int cupti_status() { return status; }

EXPORT int take_called_back() { return called_back.exchange(false) ? 1 : 0; }

EXPORT size_t take_activity_bytes() {
  if (has_records) CUPTI(cuptiActivityFlushAll)(0);
  return bytes_received.exchange(0);
}

EXPORT int InitializeInjection() {
  for (const char* soname : {"libcupti.so.13", "libcupti.so.12"}) {
    if (library == nullptr) library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
  }
  const char* mode = std::getenv("BENCHMARK_MODE");
  if (library != nullptr) status = subscribe(mode != nullptr ? mode : "");
  return 1;
}
