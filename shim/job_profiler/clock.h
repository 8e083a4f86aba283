// Kineto registers a clock of its own, and drops the records that are not on it. Once CUPTI has timed work,
// as it has for the shim, it may keep the device's records on its first clock. So CUPTI is told only if
// there is no other way: the job's records are converted on their way to it.
#pragma once

#include <cupti.h>

#include <cstddef>
#include <cstdint>

namespace fastmon::shim::job_clock {

// Null: the job's records stay as CUPTI wrote them.
void set(CUpti_TimestampCallbackFunc clock);
CUpti_TimestampCallbackFunc get();

// Puts CUPTI itself on the job's clock. Records that still come on its first clock are converted.
void hand_over();

// Whether it is known where this kind of record keeps its times.
bool converts(CUpti_ActivityKind kind);

void convert(uint8_t* buffer, size_t valid_bytes);

}  // namespace fastmon::shim::job_clock
