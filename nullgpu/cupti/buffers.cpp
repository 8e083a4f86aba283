#include "nullgpu/cupti/buffers.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "nullgpu/common/settings.h"
#include "nullgpu/cupti/failures.h"

namespace nullgpu {
namespace buffers {
namespace {

constexpr int64_t kDefaultPeriodNs = 100'000'000;
// What a later CUPTI might add.
constexpr auto kUnknownKind = static_cast<CUpti_ActivityKind>(CUPTI_ACTIVITY_KIND_COUNT + 100);
constexpr size_t kUnknownRecordBytes = 72;
constexpr size_t kCacheLineBytes = 64;
constexpr uint32_t kFirstVersionToChangeClocks = 130300;

struct Buffer {
  pid_t thread;
  uint8_t* data;
  size_t capacity;
  size_t used = 0;
  bool full = false;
  int64_t last_end_ns = 0;
  std::vector<std::pair<size_t, std::shared_ptr<Span>>> pending = {};  // With each record's offset.
};

// The client's clock at one moment of the monotonic one.
struct ClockReading {
  int64_t monotonic_ns;
  uint64_t client;
};

uint64_t real_time_ns() {
  timespec time{};
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1'000'000'000ULL + time.tv_nsec;
}

// Takes the tightest of several tries, since the thread may be preempted between the clocks.
ClockReading read_clock(CUpti_TimestampCallbackFunc clock) {
  ClockReading best{};
  int64_t best_gap_ns = INT64_MAX;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const int64_t before_ns = now_ns();
    const uint64_t client = clock();
    const int64_t gap_ns = now_ns() - before_ns;
    if (gap_ns < best_gap_ns) best = {before_ns + gap_ns / 2, client};
    best_gap_ns = std::min(best_gap_ns, gap_ns);
  }
  return best;
}

struct Clock {
  CUpti_TimestampCallbackFunc read = real_time_ns;
  ClockReading origin = read_clock(read);
  long double ticks_per_ns = 1;

  void calibrate() {
    if (read == real_time_ns) return;
    const ClockReading latest = read_clock(read);
    ticks_per_ns =
        static_cast<long double>(latest.client - origin.client) / (latest.monotonic_ns - origin.monotonic_ns);
  }

  uint64_t at(int64_t monotonic_ns) const {
    const auto elapsed_ns = static_cast<long double>(monotonic_ns - origin.monotonic_ns);
    return origin.client + static_cast<int64_t>(elapsed_ns * ticks_per_ns);
  }
};

bool is_api_call(CUpti_ActivityKind kind) {
  return kind == CUPTI_ACTIVITY_KIND_DRIVER || kind == CUPTI_ACTIVITY_KIND_RUNTIME;
}

struct Buffers {
  // Held while the client's callbacks run, so that one which flushes hangs, as it would in the real CUPTI.
  std::mutex delivery_mutex;
  std::mutex mutex;
  std::list<Buffer> outstanding;
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  Clock host_clock, device_clock = host_clock;
  bool timed_kernel = false;
  size_t dropped = 0;
  uint64_t appended = 0;
  bool worker_started = false;
  std::atomic<int64_t> period_ns = kDefaultPeriodNs;
  const pid_t process = getpid();
};

Buffers& state() { return immortal<Buffers>(); }

pid_t this_thread() {
  static thread_local const pid_t id = gettid();
  return id;
}

// The start and end that every timed kind keeps side by side. Null for other kinds.
uint64_t* times_of(uint8_t* record) {
  switch (reinterpret_cast<CUpti_Activity*>(record)->kind) {
    case CUPTI_ACTIVITY_KIND_KERNEL:
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
      return reinterpret_cast<uint64_t*>(record + offsetof(CUpti_ActivityKernel10, start));
    case CUPTI_ACTIVITY_KIND_MEMCPY:
    case CUPTI_ACTIVITY_KIND_MEMSET:
      return reinterpret_cast<uint64_t*>(record + offsetof(CUpti_ActivityMemcpy6, start));
    case CUPTI_ACTIVITY_KIND_GRAPH_TRACE:
      return reinterpret_cast<uint64_t*>(record + offsetof(CUpti_ActivityGraphTrace2, start));
    case CUPTI_ACTIVITY_KIND_DRIVER:
    case CUPTI_ACTIVITY_KIND_RUNTIME:
      return reinterpret_cast<uint64_t*>(record + offsetof(CUpti_ActivityAPI, start));
    default:
      return nullptr;
  }
}

// Fills in the times that have become known, and says whether all the buffer's work has ended.
bool settle(Buffer& buffer, int64_t time_ns) {
  std::erase_if(buffer.pending, [&](const auto& entry) {
    const int64_t end_ns = entry.second->end_ns;
    uint64_t* times = times_of(buffer.data + entry.first);
    if (times[0] == 0) times[0] = entry.second->start_ns;
    times[1] = end_ns;
    buffer.last_end_ns = std::max(buffer.last_end_ns, end_ns);
    return end_ns != 0;
  });
  return buffer.pending.empty() && buffer.last_end_ns <= time_ns;
}

// Moves the records to the client's clock, blanks the times of unfinished work, and disturbs their order.
void finalize(Buffer& buffer, int64_t time_ns, const Clock& host_clock, const Clock& device_clock) {
  uint8_t* previous = nullptr;
  const bool lost = failures::buffer_is_lost();
  for (uint8_t* record = buffer.data; record < buffer.data + buffer.used;) {
    const CUpti_ActivityKind kind = reinterpret_cast<CUpti_Activity*>(record)->kind;
    const size_t bytes = record_bytes(kind);
    if (uint64_t* times = times_of(record)) {
      const bool ended =
          times[1] != 0 && static_cast<int64_t>(times[1]) <= time_ns && (!lost || is_api_call(kind));
      const Clock& clock = is_api_call(kind) ? host_clock : device_clock;
      for (uint64_t* time : {&times[0], &times[1]}) *time = ended ? clock.at(static_cast<int64_t>(*time)) : 0;
    }
    const bool swaps = previous != nullptr && reinterpret_cast<CUpti_Activity*>(previous)->kind == kind;
    if (swaps) std::swap_ranges(previous, record, record);
    previous = swaps ? nullptr : record;
    record += bytes;
  }
}

enum class Release : uint8_t { kFullAndEnded, kEnded, kAll };

void deliver(Release release) {
  Buffers& all = state();
  const std::lock_guard delivering(all.delivery_mutex);
  std::list<Buffer> ready;
  std::unique_lock lock(all.mutex);
  const int64_t time_ns = now_ns();
  for (auto next = all.outstanding.begin(); next != all.outstanding.end();) {
    const auto buffer = next++;
    if (release == Release::kFullAndEnded && !buffer->full) continue;
    if (settle(*buffer, time_ns) || release == Release::kAll)
      ready.splice(ready.end(), all.outstanding, buffer);
  }
  Clock host_clock = all.host_clock, device_clock = all.device_clock;
  const CUpti_BuffersCallbackCompleteFunc complete = all.complete;
  lock.unlock();

  if (ready.empty()) return;
  host_clock.calibrate();
  device_clock.calibrate();
  for (Buffer& buffer : ready) {
    finalize(buffer, time_ns, host_clock, device_clock);
    complete(nullptr, 0, buffer.data, buffer.capacity, buffer.used);
  }
}

void start_worker() {
  std::thread([] {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    for (;;) {
      sleep_until(now_ns() + state().period_ns);
      deliver(Release::kFullAndEnded);
    }
  }).detach();
}

// The calling thread's buffer, or null if the client gives none.
Buffer* buffer_with_room(size_t bytes, std::unique_lock<std::mutex>& lock) {
  Buffers& all = state();
  const auto open = std::find_if(all.outstanding.rbegin(), all.outstanding.rend(),
                                 [](const Buffer& buffer) { return buffer.thread == this_thread(); });
  if (open != all.outstanding.rend() && !open->full) {
    if (open->capacity - open->used >= bytes) return &*open;
    open->full = true;
  }
  if (all.request == nullptr) return nullptr;
  const CUpti_BuffersCallbackRequestFunc request = all.request;
  Buffer fresh{this_thread(), nullptr, 0};
  size_t max_records = 0;
  lock.unlock();
  request(&fresh.data, &fresh.capacity, &max_records);
  lock.lock();
  if (fresh.data == nullptr || reinterpret_cast<uintptr_t>(fresh.data) % 8 != 0 || fresh.capacity < bytes)
    return nullptr;
  if (!std::exchange(all.worker_started, true)) start_worker();
  return &all.outstanding.emplace_back(std::move(fresh));
}

}  // namespace

size_t record_bytes(CUpti_ActivityKind kind) {
  switch (kind) {
    case CUPTI_ACTIVITY_KIND_KERNEL:
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
      return settings().quirks.kernel_record_bytes;
    case CUPTI_ACTIVITY_KIND_MEMCPY:
      return sizeof(CUpti_ActivityMemcpy6);
    case CUPTI_ACTIVITY_KIND_MEMSET:
      return sizeof(CUpti_ActivityMemset4);
    case CUPTI_ACTIVITY_KIND_DRIVER:
    case CUPTI_ACTIVITY_KIND_RUNTIME:
      return sizeof(CUpti_ActivityAPI);
    case CUPTI_ACTIVITY_KIND_GRAPH_TRACE:
      return sizeof(CUpti_ActivityGraphTrace2);
    case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION:
      return sizeof(CUpti_ActivityExternalCorrelation);
    default:
      return kind == kUnknownKind ? kUnknownRecordBytes : 0;
  }
}

void append(const void* record, size_t bytes, int64_t end_ns, std::shared_ptr<Span> pending) {
  Buffers& all = state();
  const CUpti_ActivityKind kind = static_cast<const CUpti_Activity*>(record)->kind;
  const size_t slot_bytes = record_bytes(kind);
  std::unique_lock lock(all.mutex);
  all.timed_kernel |= kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  const auto is_due = [number = ++all.appended](uint64_t every) { return every != 0 && number % every == 0; };
  const Quirks& quirks = settings().quirks;
  failures::count_record();
  const size_t unknown_bytes = is_due(quirks.unknown_record_every) ? kUnknownRecordBytes : 0;
  Buffer* buffer =
      is_due(quirks.drop_record_every) ? nullptr : buffer_with_room(slot_bytes + unknown_bytes, lock);
  if (buffer == nullptr) {
    ++all.dropped;
    return;
  }
  uint8_t* slot = buffer->data + buffer->used;
  const size_t written = std::min(bytes, slot_bytes);
  std::memcpy(slot, record, written);
  std::memset(slot + written, 0xdb, slot_bytes + unknown_bytes - written);
  if (unknown_bytes > 0) std::memcpy(slot + slot_bytes, &kUnknownKind, sizeof kUnknownKind);
  if (uint64_t* times = failures::times_are_zero() && !is_api_call(kind) ? times_of(slot) : nullptr) {
    times[0] = times[1] = 0;
  } else if (pending) {
    buffer->pending.emplace_back(buffer->used, std::move(pending));
  }
  buffer->used += slot_bytes + unknown_bytes;
  buffer->last_end_ns = std::max(buffer->last_end_ns, end_ns);
  // Another core read this buffer last, and the next record would wait for its lines.
  const size_t next_end = std::min(buffer->used + slot_bytes + kCacheLineBytes, buffer->capacity);
  for (size_t at = buffer->used; at < next_end; at += kCacheLineBytes)
    __builtin_prefetch(buffer->data + at, 1);
}

void flush(bool forced) {
  if (getpid() != state().process) {
    warn_once("CUPTI was flushed in a forked child, where it hangs");
    for (;;) pause();
  }
  deliver(forced ? Release::kAll : Release::kEnded);
}

}  // namespace buffers

namespace api {

using buffers::state;

// A later client displaces an earlier one, and also gets the buffers that the earlier one lent.
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  require(request != nullptr && complete != nullptr, CUPTI_ERROR_INVALID_PARAMETER);
  const std::lock_guard lock(state().mutex);
  state().request = request;
  state().complete = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  require(clock != nullptr, CUPTI_ERROR_INVALID_PARAMETER);
  const buffers::Clock registered{clock};
  const std::lock_guard lock(state().mutex);
  state().host_clock = registered;
  const bool sticks = settings().quirks.device_clock_sticks != 0 ||
                      failures::version() < buffers::kFirstVersionToChangeClocks;
  if (!sticks || !state().timed_kernel) state().device_clock = registered;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t* timestamp) {
  std::unique_lock lock(state().mutex);
  const CUpti_TimestampCallbackFunc clock = state().host_clock.read;
  lock.unlock();
  return answer(timestamp, clock());
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  failures::on_flush();
  buffers::flush((flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) != 0);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushPeriod(uint32_t milliseconds) {
  state().period_ns = milliseconds > 0 ? milliseconds * int64_t{1'000'000} : buffers::kDefaultPeriodNs;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  const std::lock_guard lock(state().mutex);
  return answer(dropped, std::exchange(state().dropped, 0));
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid_bytes, CUpti_Activity** record) {
  require(buffer != nullptr && record != nullptr, CUPTI_ERROR_INVALID_PARAMETER);
  uint8_t* next = buffer;
  if (*record != nullptr) next = reinterpret_cast<uint8_t*>(*record) + buffers::record_bytes((*record)->kind);
  if (next >= buffer + valid_bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return buffers::record_bytes((*record)->kind) > 0 ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_KIND;
}

}  // namespace api
}  // namespace nullgpu
