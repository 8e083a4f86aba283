// Loads CUPTI, subscribes to it, and flushes it. job_profiler/ shares it with a profiler that the job starts.
#pragma once

#include <cupti.h>

#include <mutex>
#include <string>

namespace fastmon::shim {

#define FASTMON_CUPTI_FUNCTIONS(X)          \
  X(cuptiSubscribe)                         \
  X(cuptiGetVersion)                        \
  X(cuptiGetResultString)                   \
  X(cuptiActivitySetAttribute)              \
  X(cuptiUnsubscribe)                       \
  X(cuptiEnableCallback)                    \
  X(cuptiEnableDomain)                      \
  X(cuptiActivityRegisterTimestampCallback) \
  X(cuptiGetDeviceId)                       \
  X(cuptiGetStreamIdEx)                     \
  X(cuptiGetTimestamp)                      \
  X(cuptiActivityRegisterCallbacks)         \
  X(cuptiActivityEnable)                    \
  X(cuptiActivityDisable)                   \
  X(cuptiActivityFlushAll)                  \
  X(cuptiActivityGetNextRecord)             \
  X(cuptiActivityGetNumDroppedRecords)

struct Cupti {
#define FASTMON_MEMBER(name) decltype(&::name) name = nullptr;
  FASTMON_CUPTI_FUNCTIONS(FASTMON_MEMBER)
#undef FASTMON_MEMBER
  CUpti_SubscriberHandle subscriber = nullptr;
  uint32_t version = 0;
};

// Both are filled in before any callback can arrive. Capture calls the first, whose functions leave room for
// the job's profiler. The second is CUPTI as it is.
[[gnu::visibility("hidden")]] extern constinit Cupti cupti, cupti_library;

// Held across the calls that start, flush and stop CUPTI's activity API. No callback of the shim's takes it.
[[gnu::visibility("hidden")]] extern std::recursive_mutex cupti_control;

void attach_cupti();

// Whether the function belongs to the CUPTI that this process's shim attached to, even if it has left since.
bool is_attached_cupti(const void* function);

// The caller holds cupti_control.
bool shim_uses_cupti();

// For a profiler that cannot share it. The trace ends here, as figures from a run with a hole would be wrong.
void leave_cupti_to_job();

// Its locks may be held by threads that a forked child lacks.
void forget_cupti();

// A writer that wakes while the process is being torn down must not call it. Never waits.
void abandon_cupti();

// Finds out whether CUPTI still works. If not, the shim makes no further call of it.
void check_cupti(bool launches_ceased);

// Asks CUPTI for the GPU times that it holds. `last` takes unfinished buffers too, and ends all its work for
// us.
void flush_cupti(bool last);

// Takes unfinished buffers too. The work in them that has not ended is never timed.
void flush_unfinished_gpu_times();

// Turns the timing of kernels on or off. False, with nothing done, while the job captures a graph, or if this
// release of CUPTI cannot bear it.
bool switch_gpu_times(bool on);

void report_no_cupti(const char* code, const std::string& cause, const std::string& remedy);

}  // namespace fastmon::shim
