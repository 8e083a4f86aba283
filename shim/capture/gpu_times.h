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

void start_gpu_times();

// Whether work that is launched from now on gets a time. It holds across a stop and a start.
void want_gpu_times(bool wanted);

// Takes back every buffer, finished or not, so that none of ours reaches CUPTI's next client.
void stop_gpu_times();

// Replaces `work` with what has arrived since the last call.
void take_gpu_times(std::vector<TimedWork>& work);

int64_t dropped_gpu_times();

}  // namespace fastmon::shim
