#include "shim/capture/gpu_times.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "fastmon/cupti_releases.h"
#include "fastmon/environment.h"
#include "fastmon/time_losses.h"
#include "shim/capture/cupti.h"
#include "shim/capture/driver_calls.h"
#include "shim/capture/kernels.h"
#include "shim/job_profiler/activity.h"
#include "shim/record/recorder.h"
#include "shim/session.h"

namespace fastmon::shim {
namespace {

// A busy GPU's buffer is withheld until it is full, so a small one keeps times within a few steps of
// launches.
constexpr size_t kBufferBytes = size_t{512} << 10;
constexpr size_t kMostWaiting = size_t{1} << 17;  // 6 MB, and the writer holds as many again.
constexpr CUpti_ActivityKind kKinds[] = {FASTMON_ACTIVITY_KINDS};

std::array<std::atomic<uint8_t*>, 8> spare_buffers;
std::atomic<int64_t> dropped{0};
std::atomic<int> forced_flushes{0};
std::atomic<bool> zero_times{false}, host_pinned{false};
std::atomic<bool> under_mps{false}, stopped_for_good{false};
std::atomic<bool> stale_graph_ids{false}, told_of_graph_ids{false};
int64_t clock_offset_ns = 0;
bool started = false, times_wanted = true, ever_enabled = false;  // Guarded by the lock in cupti.cpp.

struct Arrivals {
  struct Name {
    const KernelName* known = nullptr;
    uint64_t checked_in = 0;
  };

  // CUPTI shares one string among a kernel's records, but may use its place again in a later buffer.
  const KernelName* name_at(const char* text) {
    Name& name = names[text];
    if (std::exchange(name.checked_in, buffers) != buffers &&
        (name.known == nullptr || std::strcmp(name.known->name.c_str(), text) != 0)) {
      name.known = &intern_kernel_name(text);
    }
    return name.known;
  }

  std::mutex mutex;
  std::vector<TimedWork> work;
  std::unordered_map<const char*, Name> names;
  uint64_t buffers = 0;
};

Arrivals& arrivals() {
  static Arrivals instance;
  return instance;
}

// Runs on the job's threads.
void CUPTIAPI lend_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = nullptr;
  for (auto spare = spare_buffers.begin(); *buffer == nullptr && spare != spare_buffers.end(); ++spare) {
    *buffer = spare->exchange(nullptr);
  }
  if (*buffer == nullptr) {
    const KeepErrno keep_errno;
    *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
  }
  *size = *buffer != nullptr ? kBufferBytes : 0;
  *most_records = 0;
}

void keep_for_reuse(uint8_t* buffer) {
  for (auto spare = spare_buffers.begin(); buffer != nullptr && spare != spare_buffers.end(); ++spare) {
    buffer = spare->exchange(buffer);
  }
  std::free(buffer);
}

// Records have only ever grown at the end, so the leading fields read here are those of every version.
template <typename Activity>
void collect(const CUpti_Activity* record, LaunchKind kind, Arrivals& arrived) {
  const auto& activity = *reinterpret_cast<const Activity*>(record);
  if (activity.start == 0 || activity.end < activity.start) {
    if (kind == LaunchKind::kKernel && forced_flushes == 0) zero_times = true;
    return;
  }
  if (activity.graphId != 0 && stale_graph_ids) return;
  if (arrived.work.size() >= kMostWaiting) {
    ++dropped;
    return;
  }
  arrived.work.push_back({.time = {.correlation = activity.correlationId,
                                   .kind = kind,
                                   .stream = activity.streamId,
                                   .start_ns = static_cast<int64_t>(activity.start) + clock_offset_ns,
                                   .end_ns = static_cast<int64_t>(activity.end) + clock_offset_ns},
                          .device = static_cast<int16_t>(activity.deviceId)});
  if constexpr (requires { activity.name; }) {
    if (activity.name != nullptr) arrived.work.back().kernel = arrived.name_at(activity.name);
  }
}

void collect_buffer(uint8_t* buffer, size_t valid_bytes) {
  std::vector<const CUpti_Activity*> records;
  for (CUpti_Activity* record = nullptr;
       cupti.cuptiActivityGetNextRecord(buffer, valid_bytes, &record) == CUPTI_SUCCESS;) {
    records.push_back(record);
  }
  Arrivals& arrived = arrivals();
  const std::lock_guard lock(arrived.mutex);
  ++arrived.buffers;
  // Growing would hold two copies at once. Pages that are never touched cost nothing.
  arrived.work.reserve(kMostWaiting);
  for (const CUpti_Activity* record : records) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
      collect<CUpti_ActivityKernel10>(record, LaunchKind::kKernel, arrived);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      collect<CUpti_ActivityMemcpy6>(record, LaunchKind::kCopy, arrived);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY2) {
      collect<CUpti_ActivityMemcpyPtoP4>(record, LaunchKind::kCopy, arrived);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
      collect<CUpti_ActivityMemset4>(record, LaunchKind::kMemset, arrived);
    }
  }
}

// Runs on CUPTI's worker or on the thread that flushes. Our lock is never held across a call to CUPTI.
void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t, size_t valid_bytes) {
  contained([&] {
    if (buffer != nullptr && valid_bytes > 0) collect_buffer(buffer, valid_bytes);
    size_t lost = 0;
    if (cupti.cuptiActivityGetNumDroppedRecords(context, stream, &lost) == CUPTI_SUCCESS) {
      dropped += static_cast<int64_t>(lost);
    }
    keep_for_reuse(buffer);
  });
}

// CUPTI's clock is Unix time, except under WSL.
int64_t measure_clock_offset() {
  uint64_t theirs = 0;
  if (cupti.cuptiGetTimestamp(&theirs) != CUPTI_SUCCESS) return 0;
  const int64_t offset_ns = unix_ns() - static_cast<int64_t>(theirs);
  return std::abs(offset_ns) > 60'000'000'000 ? offset_ns : 0;
}

bool accepted(CUptiResult result) {
  if (result == CUPTI_SUCCESS) return true;
  report_loss(kNoGpuTimes, "CUPTI refused to time kernels (error " + std::to_string(result) +
                               "), so steps are timed on the host; use a CUPTI as new as the GPU");
  return false;
}

// The job runs on meanwhile. What it launches during a switch counts as not timed.
void enable_kinds() {
  if (stopped_for_good) return;
  if (std::exchange(ever_enabled, true) && kGraphIdsGoStale.affects(cupti.version)) stale_graph_ids = true;
  if (!accepted(cupti.cuptiActivityEnable(kKinds[0]))) return;
  for (size_t i = 1; i < std::size(kKinds); ++i) cupti.cuptiActivityEnable(kKinds[i]);
  recorder.times_off = false;
}

void disable_kinds() {
  recorder.times_off = true;
  for (const CUpti_ActivityKind kind : kKinds) cupti.cuptiActivityDisable(kind);
}

// A client finds the MPS daemon by this socket.
bool mps_is_running() {
  const std::string folder = environment("CUDA_MPS_PIPE_DIRECTORY");
  return access(((folder.empty() ? "/tmp/nvidia-mps" : folder) + "/control").c_str(), F_OK) == 0;
}

}  // namespace

// Confidential computing refuses it.
void pin_cupti_buffer() {
  uint8_t on = 1;
  size_t size = sizeof on;
  host_pinned = cupti.cuptiActivitySetAttribute(CUPTI_ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED, &size,
                                                &on) == CUPTI_SUCCESS;
}

bool times_survive_faults() { return host_pinned; }

void start_gpu_times() {
  if (!ever_enabled) under_mps = mps_is_running();
  clock_offset_ns = measure_clock_offset();
  started = accepted(cupti.cuptiActivityRegisterCallbacks(lend_buffer, take_buffer));
  if (started && times_wanted) enable_kinds();
}

// No flush is forced, since that would blank the times of the work still queued.
void want_gpu_times(bool wanted) {
  if (std::exchange(times_wanted, wanted) == wanted || !started) return;
  wanted ? enable_kinds() : disable_kinds();
}

// A profiler changes CUPTI's attributes, which is undefined while records are being taken.
void stop_gpu_times(Successor successor) {
  started = false;
  cupti.cuptiActivityFlushAll(0);
  if (successor == Successor::kProfiler || !kDisableDeadlocks.affects(cupti.version)) disable_kinds();
  cupti.cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
}

bool prepare_replay() {
  if (times_are_off()) return false;
  if (!stale_graph_ids.load(std::memory_order_relaxed)) return true;
  if (!told_of_graph_ids.exchange(true)) {
    contained([] {
      report_loss(kNoGpuTimes,
                  "CUPTI " + cupti_release_name(cupti.version) + " " + std::string(kGraphIdsGoStale.symptom) +
                      ", so their times match no launch and steps with graphs are timed on the host; " +
                      cupti_release_name(kGraphIdsGoStale.fixed_in) + " does not");
    });
  }
  return false;
}

// It hangs only on some cards and drivers, but which these are cannot be asked from a callback.
void prepare_cooperative_launch() {
  if (!under_mps.load(std::memory_order_relaxed) || stopped_for_good.exchange(true)) return;
  contained([] {
    if (!job_has_activity()) disable_kinds();
    report_loss(kNoGpuTimes,
                "CUPTI can hang when it times a cooperative kernel under MPS, so steps are timed on the host "
                "from here on");
  });
}

Flush::Flush(uint32_t flags) : forced_((flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) != 0 ? 1 : 0) {
  forced_flushes += forced_;
}

Flush::~Flush() { forced_flushes -= forced_; }

void take_gpu_times(std::vector<TimedWork>& work) {
  work.clear();
  const std::lock_guard lock(arrivals().mutex);
  work.swap(arrivals().work);
}

int64_t dropped_gpu_times() { return dropped; }

bool saw_zero_times() { return zero_times; }

}  // namespace fastmon::shim
