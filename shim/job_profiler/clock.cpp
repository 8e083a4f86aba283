#include "shim/job_profiler/clock.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <mutex>

#include "shim/capture/cupti.h"
#include "shim/record/clock.h"

namespace fastmon::shim::job_clock {
namespace {

struct Layout {
  CUpti_ActivityKind kind;
  std::array<size_t, 5> times;  // Their offsets, which no release has moved; then zeros.
};

#define FASTMON_SPAN(Record) offsetof(Record, start), offsetof(Record, end)
#define FASTMON_KERNEL(Record) \
  FASTMON_SPAN(Record), offsetof(Record, completed), offsetof(Record, queued), offsetof(Record, submitted)

// All that Kineto enables, and what CUPTI sends along with those.
constexpr Layout kLayouts[] = {
    {CUPTI_ACTIVITY_KIND_RUNTIME, {FASTMON_SPAN(CUpti_ActivityAPI)}},
    {CUPTI_ACTIVITY_KIND_DRIVER, {FASTMON_SPAN(CUpti_ActivityAPI)}},
    {CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, {}},
    {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, {FASTMON_KERNEL(CUpti_ActivityKernel10)}},
    {CUPTI_ACTIVITY_KIND_KERNEL, {FASTMON_KERNEL(CUpti_ActivityKernel10)}},
    {CUPTI_ACTIVITY_KIND_MEMCPY, {FASTMON_SPAN(CUpti_ActivityMemcpy6)}},
    {CUPTI_ACTIVITY_KIND_MEMCPY2, {FASTMON_SPAN(CUpti_ActivityMemcpyPtoP4)}},
    {CUPTI_ACTIVITY_KIND_MEMSET, {FASTMON_SPAN(CUpti_ActivityMemset4)}},
    {CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, {FASTMON_SPAN(CUpti_ActivitySynchronization2)}},
    {CUPTI_ACTIVITY_KIND_CUDA_EVENT, {offsetof(CUpti_ActivityCudaEvent2, deviceTimestamp)}},
    {CUPTI_ACTIVITY_KIND_OVERHEAD, {FASTMON_SPAN(CUpti_ActivityOverhead3)}},
};

const Layout* layout_of(CUpti_ActivityKind kind) {
  const Layout* found = std::ranges::find(kLayouts, kind, &Layout::kind);
  return found != std::end(kLayouts) ? found : nullptr;
}

std::atomic<CUpti_TimestampCallbackFunc> handed_over{nullptr};
std::atomic<int64_t> first_clock_offset_ns{0};  // From Unix time, once CUPTI no longer tells that clock.

uint64_t read_first_clock() {
  if (handed_over.load() != nullptr) return static_cast<uint64_t>(unix_ns() + first_clock_offset_ns);
  uint64_t time_ns = 0;
  cupti_library.cuptiGetTimestamp(&time_ns);
  return time_ns;
}

// Both clocks at one moment.
struct Reading {
  uint64_t cupti_ns = 0, ticks = 0;
};

// Takes the tightest of several tries, since the thread may be preempted between the clocks.
Reading read_clocks(CUpti_TimestampCallbackFunc clock) {
  Reading best;
  uint64_t tightest_ns = UINT64_MAX;
  for (int attempt = 0; attempt < 8; ++attempt) {
    const uint64_t before_ns = read_first_clock();
    const uint64_t ticks = clock();
    const uint64_t after_ns = read_first_clock();
    if (after_ns - before_ns >= tightest_ns) continue;
    tightest_ns = after_ns - before_ns;
    best = {before_ns + tightest_ns / 2, ticks};
  }
  return best;
}

struct JobClock {
  CUpti_TimestampCallbackFunc read = nullptr;
  Reading origin;
};

std::mutex clock_mutex;
JobClock registered;

JobClock current() {
  const std::lock_guard lock(clock_mutex);
  return registered;
}

// Records lie between the two readings, so the line through those errs no more than they do.
void convert_record(uint8_t* record, size_t bytes, const Reading& from, const Reading& to) {
  const Layout* layout = layout_of(reinterpret_cast<const CUpti_Activity*>(record)->kind);
  if (layout == nullptr || to.cupti_ns == from.cupti_ns) return;
  const auto distance = [](uint64_t a, uint64_t b) {
    return static_cast<double>(static_cast<int64_t>(b - a));
  };
  const double ticks_per_ns = distance(from.ticks, to.ticks) / distance(from.cupti_ns, to.cupti_ns);
  for (const size_t offset : layout->times) {
    uint64_t time = CUPTI_TIMESTAMP_UNKNOWN;
    if (offset != 0 && offset + sizeof time <= bytes) std::memcpy(&time, record + offset, sizeof time);
    if (time == CUPTI_TIMESTAMP_UNKNOWN) continue;
    const bool on_job_clock = handed_over.load() != nullptr &&
                              std::abs(distance(time, to.ticks)) < std::abs(distance(time, to.cupti_ns));
    if (on_job_clock) continue;
    time = from.ticks +
           static_cast<uint64_t>(static_cast<int64_t>(distance(from.cupti_ns, time) * ticks_per_ns));
    std::memcpy(record + offset, &time, sizeof time);
  }
}

}  // namespace

void set(CUpti_TimestampCallbackFunc clock) {
  const Reading origin = clock != nullptr ? read_clocks(clock) : Reading{};
  const std::lock_guard lock(clock_mutex);
  registered = {clock, origin};
}

CUpti_TimestampCallbackFunc get() { return current().read; }

void hand_over() {
  const CUpti_TimestampCallbackFunc clock = get();
  if (clock == handed_over) return;
  first_clock_offset_ns = static_cast<int64_t>(read_first_clock()) - unix_ns();
  handed_over = clock;
  cupti_library.cuptiActivityRegisterTimestampCallback(clock);
}

bool converts(CUpti_ActivityKind kind) { return layout_of(kind) != nullptr; }

// A record's size differs between releases, and shows only in where the next one begins.
void convert(uint8_t* buffer, size_t valid_bytes) {
  const JobClock clock = current();
  if (clock.read == nullptr || buffer == nullptr || valid_bytes == 0) return;
  const Reading now = read_clocks(clock.read);
  CUpti_Activity* next = nullptr;
  const auto advance = [&] {
    return cupti_library.cuptiActivityGetNextRecord(buffer, valid_bytes, &next) == CUPTI_SUCCESS;
  };
  for (bool more = advance(); more;) {
    auto* record = reinterpret_cast<uint8_t*>(next);
    more = advance();
    const uint8_t* end = more ? reinterpret_cast<uint8_t*>(next) : buffer + valid_bytes;
    convert_record(record, static_cast<size_t>(end - record), clock.origin, now);
  }
}

}  // namespace fastmon::shim::job_clock
