#include "shim/capture/cupti.h"

#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "fastmon/cupti_releases.h"
#include "fastmon/cupti_search.h"
#include "shim/capture/cupti_health.h"
#include "shim/capture/driver.h"
#include "shim/capture/driver_callbacks.h"
#include "shim/capture/gpu_times.h"
#include "shim/capture/hook.h"
#include "shim/job_profiler/activity.h"
#include "shim/job_profiler/buffers.h"
#include "shim/job_profiler/callbacks.h"
#include "shim/record/recorder.h"
#include "shim/session.h"

namespace fastmon::shim {

constinit Cupti cupti, cupti_library;
std::recursive_mutex cupti_control;

namespace {

bool attached = false;
std::atomic<bool> job_has_profiler{false};
std::atomic<const LoadedObject*> attached_library{nullptr};

std::vector<std::string> loaded_paths() {
  std::vector<std::string> paths;
  for (LoadedObject& object : loaded_objects()) paths.push_back(std::move(object.path));
  return paths;
}

bool load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  bool complete = library != nullptr;
#define FASTMON_LOAD(name)                     \
  complete = complete && (cupti_library.name = \
                              reinterpret_cast<decltype(cupti.name)>(dlsym(library, #name))) != nullptr;
  FASTMON_CUPTI_FUNCTIONS(FASTMON_LOAD)
#undef FASTMON_LOAD
  dlerror();
  return complete;
}

void report_other_profiler() {
  report_no_cupti("other_profiler", "another profiler holds CUPTI", "run without it");
}

CUptiResult CUPTIAPI flush_own_buffers(uint32_t flags) {
  if (job_has_activity() || in_resource_callback()) return CUPTI_SUCCESS;
  const Flush flush(flags);
  return cupti_library.cuptiActivityFlushAll(flags);
}

void attach(CUpti_SubscriberHandle subscriber) {
  const std::lock_guard lock(cupti_control);
  cupti = cupti_library;
  cupti.subscriber = subscriber;
  // Some releases crash in this call unless they are attached to a driver.
  cupti.cuptiGetVersion(&cupti.version);
  cupti.cuptiEnableCallback = enable_own_callback;
  cupti.cuptiActivityRegisterCallbacks = register_own_buffers;
  cupti.cuptiActivityFlushAll = flush_own_buffers;
  attached = true;
  const auto inside = reinterpret_cast<uintptr_t>(cupti_library.cuptiSubscribe);
  for (const LoadedObject& object : loaded_objects()) {
    if (object.holds(inside)) attached_library = new LoadedObject(object);
  }
  find_driver_queries();
  watch_cupti_health();
  enable_driver_callbacks();
  pin_cupti_buffer();
  start_gpu_times();
}

void detach(Successor successor) {
  if (!shim_uses_cupti()) return;
  attached = false;
  if (!job_has_activity()) stop_gpu_times(successor);
  end_own_subscription();
}

const CuptiFault* fault_against_sampling() {
  if (kDisableDeadlocks.affects(cupti.version)) return &kDisableDeadlocks;
  return kGraphIdsGoStale.affects(cupti.version) && job_uses_graphs() ? &kGraphIdsGoStale : nullptr;
}

}  // namespace

void attach_cupti() {
  if (job_has_profiler) return report_other_profiler();
  std::string refusal;
  for (const std::string& path : cupti_candidates(loaded_paths())) {
    if (!load(path)) continue;
    CUpti_SubscriberHandle subscriber = nullptr;
    const CUptiResult result = cupti_library.cuptiSubscribe(&subscriber, on_callback, nullptr);
    if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) return report_other_profiler();
    if (result != CUPTI_SUCCESS) {
      if (refusal.empty())
        refusal = path + " does not work with this driver (error " + std::to_string(result) + ")";
      continue;
    }
    return attach(subscriber);
  }
  report_no_cupti("no_cupti", refusal.empty() ? "CUPTI was not found" : refusal,
                  "install the CUPTI of the job's CUDA version, or set FASTMON_CUPTI to its libcupti.so");
}

bool is_attached_cupti(const void* function) {
  const LoadedObject* library = attached_library;
  return library != nullptr && library->holds(reinterpret_cast<uintptr_t>(function));
}

bool shim_uses_cupti() { return attached && cupti_stop() == nullptr; }

void leave_cupti_to_job() {
  job_has_profiler = true;
  if (attached_library.load() == nullptr) return;
  contained([] {
    const std::lock_guard lock(cupti_control);
    detach(Successor::kProfiler);
    report_loss(
        "gave_way",
        "the job started a profiler that cannot share CUPTI, so fastmon gave way and recorded nothing "
        "from then on; turn that profiler off to cover the whole run");
    stop_session();
  });
}

void forget_cupti() { attached_library = nullptr; }

void abandon_cupti() {
  const std::unique_lock lock(cupti_control, std::try_to_lock);
  if (lock) attached = false;
}

// A profiler that has the activity API would record the probe as a call of the job's.
void check_cupti(bool launches_ceased) {
  const std::lock_guard lock(cupti_control);
  if (shim_uses_cupti() && !job_has_activity()) probe_cupti(launches_ceased);
  if (cupti_stop() != nullptr && std::exchange(attached, false)) forget_subscription();
}

void flush_cupti(bool last) {
  const std::lock_guard lock(cupti_control);
  if (!shim_uses_cupti()) return;
  if (last) return detach(Successor::kNone);
  cupti.cuptiActivityFlushAll(0);
}

void flush_unfinished_gpu_times() {
  const std::lock_guard lock(cupti_control);
  if (shim_uses_cupti()) cupti.cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
}

bool switch_gpu_times(bool on) {
  const std::lock_guard lock(cupti_control);
  if (!shim_uses_cupti() || is_capturing_graph()) return false;
  if (const CuptiFault* fault = on ? nullptr : fault_against_sampling()) {
    report_loss("not_sampled", "FASTMON_TIMING=sampled is not followed, and every step is timed: CUPTI " +
                                   cupti_release_name(cupti.version) + " " + std::string(fault->symptom) +
                                   "; " + cupti_release_name(fault->fixed_in) + " does not");
    return false;
  }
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
