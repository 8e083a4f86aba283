#include "nullgpu/driver/timeline.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "nullgpu/common/settings.h"
#include "nullgpu/driver/faults.h"

namespace nullgpu::timeline {
namespace {

constexpr size_t kQueueDepth = 1024;
constexpr size_t kQueueRefill = 64;  // A full queue drains by this much before its thread wakes.
constexpr int64_t kLaunchLatencyNs = 4000;

struct Timeline {
  std::mutex mutex;
  std::condition_variable progress;
  std::vector<Stream*> stalled;  // The streams whose queue is not empty.
  uint32_t next_stream_id = 7;   // Real traces begin with the default stream as 7.
  const int64_t latency_ns = settings().instant ? 0 : kLaunchLatencyNs;
};

Timeline& timeline() { return immortal<Timeline>(); }

bool can_start(const Work& work) { return !work.waits_for || work.waits_for->end_ns != 0; }

int64_t start_of(const Stream& stream, const Work& work, int64_t submitted_ns) {
  const int64_t latency_ns = work.duration_ns > 0 ? timeline().latency_ns : 0;
  const int64_t start_ns = std::max(stream.busy_until_ns, submitted_ns + latency_ns);
  return work.waits_for ? std::max(start_ns, work.waits_for->end_ns.load()) : start_ns;
}

void complete(Stream& stream, const Work& work, int64_t end_ns) {
  if (work.effect) work.effect();
  stream.busy_until_ns = end_ns;
  if (work.duration_ns > 0) stream.recent_ends_ns[stream.placed_count++ % kQueueDepth] = end_ns;
}

void complete_front(Stream& stream, int64_t end_ns) {
  const Stream::Queued& front = stream.queue.front();
  complete(stream, front.work, end_ns);
  front.span->end_ns = end_ns;
  stream.queue.pop_front();
}

// Returns whether anything ended.
bool advance(Stream& stream) {
  const size_t before = stream.queue.size();
  while (!stream.queue.empty()) {
    const Stream::Queued& front = stream.queue.front();
    if (front.span->start_ns != 0 || !can_start(front.work)) break;
    const int64_t start_ns = start_of(stream, front.work, front.submitted_ns);
    front.span->start_ns = start_ns;
    if (front.work.rendezvous) {
      front.work.rendezvous->begin(&stream, start_ns);
    } else {
      complete_front(stream, start_ns + front.work.duration_ns);
    }
  }
  return stream.queue.size() != before;
}

Placement append(Stream& stream, Work&& work, int64_t submitted_ns) {
  if (stream.queue.empty() && !work.rendezvous && can_start(work)) {
    const int64_t start_ns = start_of(stream, work, submitted_ns);
    complete(stream, work, start_ns + work.duration_ns);
    return {start_ns, stream.busy_until_ns, nullptr};
  }
  if (stream.queue.empty()) timeline().stalled.push_back(&stream);
  auto span = std::make_shared<Span>();
  stream.queue.push_back({std::move(work), submitted_ns, span});
  advance(stream);
  return {0, 0, std::move(span)};
}

std::shared_ptr<Span> to_span(Placement placement) {
  if (placement.pending) return std::move(placement.pending);
  auto span = std::make_shared<Span>();
  span->start_ns = placement.start_ns;
  span->end_ns = placement.end_ns;
  return span;
}

std::shared_ptr<Span> tail_of(const Stream& stream) {
  if (!stream.queue.empty()) return stream.queue.back().span;
  return to_span({1, std::max<int64_t>(stream.busy_until_ns, 1), nullptr});
}

// The legacy default stream and the streams made without CU_STREAM_NON_BLOCKING wait for each other.
void order_with_legacy_stream(Stream& stream, int64_t submitted_ns) {
  const Context& context = *stream.context;
  if (!context.has_blocking_streams || (stream.flags & CU_STREAM_NON_BLOCKING) != 0) return;
  for (const Stream* other : context.streams) {
    if (other == &stream || (other->flags & CU_STREAM_NON_BLOCKING) != 0) continue;
    if (&stream != context.legacy_stream && other != context.legacy_stream) continue;
    if (other->queue.empty() && other->busy_until_ns <= submitted_ns) continue;
    append(stream, {.waits_for = tail_of(*other)}, submitted_ns);
  }
}

// Returns the time at which there is room.
int64_t wait_for_room(Stream& stream, std::unique_lock<std::mutex>& lock) {
  timeline().progress.wait(lock, [&] { return stream.queue.size() < kQueueDepth || has_faulted(); });
  require_no_fault();
  const int64_t time_ns = now_ns();
  const size_t oldest = stream.placed_count + stream.queue.size();
  if (stream.recent_ends_ns[oldest % kQueueDepth] <= time_ns) return time_ns;
  const size_t refill = std::min(kQueueRefill, kQueueDepth - 1 - stream.queue.size());
  const int64_t wake_ns = stream.recent_ends_ns[(oldest + refill) % kQueueDepth];
  lock.unlock();
  sleep_until(wake_ns);
  lock.lock();
  return now_ns();
}

}  // namespace

Stream& create_stream(Context& context, unsigned flags, int priority) {
  const std::lock_guard lock(timeline().mutex);
  auto reusable = std::ranges::find_if(context.streams, [](const Stream* stream) {
    return stream->destroyed && stream->queue.empty() && stream->busy_until_ns <= now_ns();
  });
  Stream& stream = reusable != context.streams.end() ? **reusable : *context.streams.emplace_back(new Stream);
  stream.id = timeline().next_stream_id++;
  stream.context = &context;
  stream.flags = flags;
  stream.priority = priority;
  stream.destroyed = false;
  stream.recent_ends_ns.resize(kQueueDepth);
  if (context.legacy_stream != nullptr && (flags & CU_STREAM_NON_BLOCKING) == 0)
    context.has_blocking_streams = true;
  return stream;
}

Placement place(Stream& stream, Work&& work) {
  require_no_fault();
  std::unique_lock lock(timeline().mutex);
  const int64_t submitted_ns = work.duration_ns > 0 ? wait_for_room(stream, lock) : now_ns();
  order_with_legacy_stream(stream, submitted_ns);
  return append(stream, std::move(work), submitted_ns);
}

void finish(Stream& stream, int64_t end_ns) {
  Timeline& all = timeline();
  const std::lock_guard lock(all.mutex);
  complete_front(stream, std::max(end_ns, stream.queue.front().span->start_ns + 1));
  for (bool moved = true; moved;) {
    moved = false;
    for (Stream* stalled : all.stalled) moved |= advance(*stalled);
  }
  std::erase_if(all.stalled, [](const Stream* stalled) { return stalled->queue.empty(); });
  all.progress.notify_all();
}

std::shared_ptr<Span> mark(Stream& stream) { return to_span(place(stream, {})); }

bool is_idle(const Stream& stream) {
  require_no_fault();
  const std::lock_guard lock(timeline().mutex);
  return stream.queue.empty() && stream.busy_until_ns <= now_ns();
}

bool has_passed(const Span& span) {
  require_no_fault();
  const int64_t end_ns = span.end_ns;
  return end_ns != 0 && end_ns <= now_ns();
}

bool drains() {
  constexpr std::chrono::milliseconds kPatience{100};
  std::unique_lock lock(timeline().mutex);
  return timeline().progress.wait_for(lock, kPatience, [] { return timeline().stalled.empty(); });
}

void wait(const Span& span) {
  if (span.end_ns == 0) {
    std::unique_lock lock(timeline().mutex);
    timeline().progress.wait(lock, [&] { return span.end_ns != 0 || has_faulted(); });
  }
  require_no_fault();
  sleep_until(span.end_ns);
}

void wait(Context& context) {
  std::vector<std::shared_ptr<Span>> tails;
  int64_t busy_until_ns = 0;
  {
    const std::lock_guard lock(timeline().mutex);
    for (const Stream* stream : context.streams) {
      busy_until_ns = std::max(busy_until_ns, stream->busy_until_ns);
      if (!stream->queue.empty()) tails.push_back(tail_of(*stream));
    }
  }
  for (const auto& tail : tails) wait(*tail);
  sleep_until(busy_until_ns);
}

void wake_waiters() {
  const std::lock_guard lock(timeline().mutex);
  timeline().progress.notify_all();
}

}  // namespace nullgpu::timeline
