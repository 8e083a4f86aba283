// GPU times, from CUPTI's activity records.
#pragma once

#include <cstdint>
#include <vector>

#include "fastmon/events.h"

namespace fastmon::shim {

struct TimedWork {
  GpuTime time;  // In Unix time, with the kernel still to be filled in.
  const KernelName* kernel = nullptr;
  int16_t device = 0;
};

// Moves CUPTI's buffer from the device to the host, where it outlasts a kernel's fault. Before any context.
void pin_cupti_buffer();
bool times_survive_faults();

void start_gpu_times();

// Whether work that is launched from now on gets a time. It holds across a stop and a start.
void want_gpu_times(bool wanted);

enum class Successor : uint8_t { kNone, kProfiler };

// Takes back every buffer, finished or not, so that none of ours reaches CUPTI's next client.
void stop_gpu_times(Successor successor);

// These two are called in the launch's callback, before the launch. The first says whether times are due.
bool prepare_replay();
void prepare_cooperative_launch();

// Spans a flush. A forced one returns unfinished work with zero times, which is no fault of CUPTI's.
class Flush {
 public:
  explicit Flush(uint32_t flags);
  ~Flush();
  Flush(const Flush&) = delete;
  Flush& operator=(const Flush&) = delete;

 private:
  const int forced_;
};

// Replaces `work` with what has arrived since the last call.
void take_gpu_times(std::vector<TimedWork>& work);

int64_t dropped_gpu_times();

// Whether kernels have finished and still come with zero times.
bool saw_zero_times();

}  // namespace fastmon::shim
