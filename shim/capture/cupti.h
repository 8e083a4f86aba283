// Loads CUPTI, subscribes to it, and gives it up when the job starts a profiler of its own.
#pragma once

#include <cupti.h>

#include <string>

namespace fastmon::shim {

#define FASTMON_CUPTI_FUNCTIONS(X)  \
  X(cuptiSubscribe)                 \
  X(cuptiUnsubscribe)               \
  X(cuptiEnableCallback)            \
  X(cuptiGetDeviceId)               \
  X(cuptiGetStreamIdEx)             \
  X(cuptiGetTimestamp)              \
  X(cuptiActivityRegisterCallbacks) \
  X(cuptiActivityEnable)            \
  X(cuptiActivityDisable)           \
  X(cuptiActivityFlushAll)          \
  X(cuptiActivityGetNextRecord)     \
  X(cuptiActivityGetNumDroppedRecords)

struct Cupti {
#define FASTMON_MEMBER(name) decltype(&::name) name = nullptr;
  FASTMON_CUPTI_FUNCTIONS(FASTMON_MEMBER)
#undef FASTMON_MEMBER
  CUpti_SubscriberHandle subscriber = nullptr;
};

// Filled in before any callback can arrive.
[[gnu::visibility("hidden")]] extern constinit Cupti cupti;

void attach_cupti();

// Asks CUPTI for the GPU times that it holds. `last` takes unfinished buffers too, and ends all its work for
// us.
void flush_cupti(bool last);

// Turns the timing of kernels on or off. False, with nothing done, while the job captures a graph.
bool switch_gpu_times(bool on);

void report_no_cupti(const char* code, const std::string& cause, const std::string& remedy);

}  // namespace fastmon::shim
