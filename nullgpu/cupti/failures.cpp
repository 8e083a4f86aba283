#include "nullgpu/cupti/failures.h"

#include <unistd.h>

#include <csignal>
#include <map>
#include <mutex>

#include "nullgpu/common/settings.h"

#include "fastmon/cupti_releases.h"

namespace nullgpu::failures {
namespace {

constexpr uint64_t kReplaysBeforeCrash = 1000;

constinit std::atomic<uint64_t> records = 0, flushes = 0, replays = 0;
constinit std::atomic<bool> any_launched = false, was_disabled = false, restarted = false, stopped = false;
constinit thread_local bool launched_here = false;
constinit thread_local uint32_t latest_replay = 0;

const Quirks& quirks() { return settings().quirks; }

[[noreturn]] void hang(const std::string& why) {
  warn_once(why);
  for (;;) pause();
}

void crash(const std::string& why) {
  warn_once(why);
  std::raise(SIGSEGV);
}

// The id of the graph's first launch that was recorded.
uint32_t first_id_of(uint32_t graph, uint32_t correlation_id) {
  struct FirstIds {
    std::mutex mutex;
    std::map<uint32_t, uint32_t> by_graph;
  };
  auto& first = immortal<FirstIds>();
  const std::lock_guard lock(first.mutex);
  return first.by_graph.try_emplace(graph, correlation_id).first->second;
}

uint32_t on_node(uint32_t graph, uint32_t correlation_id) {
  const bool begins = std::exchange(latest_replay, correlation_id) != correlation_id;
  if (begins && ++replays > kReplaysBeforeCrash && fastmon::kGraphsCrash.affects(version()) &&
      !buffer_is_on_host())
    crash("this CUPTI crashes in a long run with graphs, unless its buffer is host-pinned");
  if (!fastmon::kGraphIdsGoStale.affects(version()) || !(begins || restarted)) return correlation_id;
  const uint32_t first = first_id_of(graph, correlation_id);
  return restarted ? first : correlation_id;
}

}  // namespace

uint32_t version() {
  return quirks().cupti_version != 0 ? static_cast<uint32_t>(quirks().cupti_version) : CUPTI_API_VERSION;
}

void on_enable_kernels() {
  if (was_disabled) restarted = true;
}

void on_disable_kernels() {
  was_disabled = true;
  if (fastmon::kDisableDeadlocks.affects(version()) && any_launched && !launched_here && !stopped)
    hang("this CUPTI deadlocks when one thread disables kernel records and others launch");
}

void on_flush() {
  note_call("cuptiActivityFlushAll");
  const uint64_t most = quirks().flush_crashes_after;
  if (most != 0 && fastmon::kFlushCrashes.affects(version()) && ++flushes > most)
    crash("this CUPTI crashes in a flush");
}

uint32_t on_work(const Activity& activity, uint32_t correlation_id) {
  if (!std::exchange(launched_here, true)) any_launched = true;
  if (activity.cooperative && quirks().under_mps != 0) hang("CUPTI hangs on a cooperative kernel under MPS");
  if (quirks().slows_every != 0 && fastmon::kTracingSlowsDown.affects(version())) {
    const int64_t until_ns = now_ns() + static_cast<int64_t>(records / quirks().slows_every) * 1000;
    while (now_ns() < until_ns) continue;
  }
  if (quirks().ids_need_api_records != 0 && !records_any_call()) return 0;
  return activity.graph_id != 0 ? on_node(activity.graph_id, correlation_id) : correlation_id;
}

// The caller holds the buffers' lock.
void count_record() { records.store(records.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }

void stop_if_due() {
  const uint64_t after = quirks().cupti_fatal_after;
  if (after == 0 || records < after || stopped.exchange(true)) return;
  announce_fatal_error(CUPTI_ERROR_OUT_OF_MEMORY, "the null GPU was told to fail");
  finalize();
}

bool times_are_zero() { return quirks().zero_times_after != 0 && records > quirks().zero_times_after; }

bool buffer_is_lost() { return !buffer_is_on_host() && find_driver()->has_faulted(); }

void note_call(const char* name) {
  if (stopped) warn_once(std::string(name) + " starts CUPTI again after its fatal error");
}

void on_call_in_callback(const ApiCall& call) {
  const std::string what = std::string(call.name) + (call.status != 0 ? " failed" : " was called") +
                           " inside a callback of CUPTI, which NVIDIA does not support";
  if (quirks().calls_in_callbacks > 1) hang(what);
  if (quirks().calls_in_callbacks > 0) warn_once(what);
}

}  // namespace nullgpu::failures
