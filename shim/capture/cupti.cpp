#include "shim/capture/cupti.h"

#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "fastmon/cupti_search.h"
#include "shim/capture/driver_callbacks.h"
#include "shim/capture/gpu_times.h"
#include "shim/capture/hook.h"
#include "shim/record/recorder.h"
#include "shim/session.h"

namespace fastmon::shim {

constinit Cupti cupti;

namespace {

// Held across the calls that start, flush and stop CUPTI. No callback takes it.
std::mutex control;
bool attached = false;
std::atomic<bool> ever_attached{false}, job_has_profiler{false};

std::vector<std::string> loaded_paths() {
  std::vector<std::string> paths;
  for (LoadedObject& object : loaded_objects()) paths.push_back(std::move(object.path));
  return paths;
}

bool load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  bool complete = library != nullptr;
#define FASTMON_LOAD(name) \
  complete =               \
      complete && (cupti.name = reinterpret_cast<decltype(cupti.name)>(dlsym(library, #name))) != nullptr;
  FASTMON_CUPTI_FUNCTIONS(FASTMON_LOAD)
#undef FASTMON_LOAD
  dlerror();
  return complete;
}

void report_other_profiler() {
  report_no_cupti("other_profiler", "another profiler holds CUPTI", "run without it");
}

void detach() {
  if (!attached) return;
  attached = false;
  stop_gpu_times();
  cupti.cuptiUnsubscribe(cupti.subscriber);
}

// CUPTI serves one client, and the job's own profiler comes first. The trace ends here, since figures
// from a run with a hole in it would be wrong.
void give_way() {
  job_has_profiler = true;
  if (!ever_attached || is_off()) return;
  contained([] {
    const std::lock_guard lock(control);
    detach();
    report_loss("gave_way",
                "the job started a profiler of its own, so fastmon gave way and recorded nothing "
                "from then on; turn that profiler off to cover the whole run");
    stop_session();
  });
}

template <typename Function, typename... Arguments>
CUptiResult give_way_to(Function* real, Arguments... arguments) {
  if (real == nullptr) return CUPTI_ERROR_NOT_INITIALIZED;
  give_way();
  return real(arguments...);
}

}  // namespace

void attach_cupti() {
  if (job_has_profiler) return report_other_profiler();
  std::string refusal;
  for (const std::string& path : cupti_candidates(loaded_paths())) {
    if (!load(path)) continue;
    const CUptiResult result = cupti.cuptiSubscribe(&cupti.subscriber, on_driver_call, nullptr);
    if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) return report_other_profiler();
    if (result != CUPTI_SUCCESS) {
      if (refusal.empty())
        refusal = path + " does not work with this driver (error " + std::to_string(result) + ")";
      continue;
    }
    const std::lock_guard lock(control);
    attached = ever_attached = true;
    enable_driver_callbacks();
    start_gpu_times();
    return;
  }
  report_no_cupti("no_cupti", refusal.empty() ? "CUPTI was not found" : refusal,
                  "install the CUPTI of the job's CUDA version, or set FASTMON_CUPTI to its libcupti.so");
}

void flush_cupti(bool last) {
  const std::lock_guard lock(control);
  if (!attached) return;
  if (last) return detach();
  cupti.cuptiActivityFlushAll(0);
}

bool switch_gpu_times(bool on) {
  const std::lock_guard lock(control);
  if (is_capturing_graph()) return false;
  want_gpu_times(on);
  return true;
}

void report_no_cupti(const char* code, const std::string& cause, const std::string& remedy) {
  report_loss(code, cause +
                        ", so kernels are not seen: GPU times, attention FLOPs and the optimizer's tensors "
                        "are lost; " +
                        remedy);
}

}  // namespace fastmon::shim

using fastmon::shim::give_way_to;

// The shim's own calls go through a handle, so only the job's arrive here.
extern "C" {

FASTMON_EXPORT CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc callback,
                                          void* data) {
  return give_way_to(FASTMON_REAL(cuptiSubscribe, FASTMON_CALLER), subscriber, callback, data);
}

FASTMON_EXPORT CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc callback,
                                             void* data, CUpti_SubscriberParams* parameters) {
  return give_way_to(FASTMON_REAL(cuptiSubscribe_v2, FASTMON_CALLER), subscriber, callback, data, parameters);
}

FASTMON_EXPORT CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                                          CUpti_BuffersCallbackCompleteFunc complete) {
  return give_way_to(FASTMON_REAL(cuptiActivityRegisterCallbacks, FASTMON_CALLER), request, complete);
}

FASTMON_EXPORT CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  return give_way_to(FASTMON_REAL(cuptiActivityRegisterTimestampCallback, FASTMON_CALLER), clock);
}

}  // extern "C"
