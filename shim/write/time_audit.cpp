#include "shim/write/time_audit.h"

#include <cstdio>

#include "fastmon/time_losses.h"
#include "shim/decode/signature.h"

namespace fastmon::shim {
namespace {

// A few kernels may just not have finished, and until the end their times can wait in CUPTI's buffers.
constexpr int64_t kMoreThanQueuesHold = 4096, kMoreThanBuffersHold = 1 << 18;
// The driver has some work of its own, as when it loads a module. That shows only in a very short job.
constexpr int64_t kEnoughTimes = 1024, kMaterialPercent = 1;

int64_t duration_ns(const TimedWork& work) { return work.time.end_ns - work.time.start_ns; }

std::string cause_of(const TimedWork& work) {
  if (work.time.correlation == 0) return "CUPTI gave it no correlation id";
  if (work.kernel == nullptr) return "copies or fills came by a call that this fastmon does not follow";
  return "kernels such as " + std::string(Template(demangle(work.kernel->name)).name) +
         " were launched from the device, or by a call that this fastmon does not follow";
}

}  // namespace

Notice notice_of(const CuptiStop& stop, int64_t start_unix_ns) {
  // localtime would read TZ, and race with the job's setenv.
  constexpr int64_t kDayS = 86'400;
  const auto second = static_cast<int>(stop.unix_ns / 1'000'000'000 % kDayS);
  char when[64];
  std::snprintf(when, sizeof when, "%02d:%02d:%02d UTC, %.1f s into the run", second / 3600, second / 60 % 60,
                second % 60, static_cast<double>(stop.unix_ns - start_unix_ns) / 1e9);
  return {
      kCuptiStopped,
      std::string("CUPTI stopped at ") + when + " (" + stop.cause +
          "). From then on kernels, graphs and the driver's allocations are not seen, and steps are counted "
          "by their library calls and timed on the host"};
}

Notice zero_times_notice() {
  return {
      kZeroTimes,
      "CUPTI returned finished kernels without their times, as it does for want of device memory, so their "
      "steps are timed on the host"};
}

void TimeAudit::add(const Launch& launch) {
  Ids& ids = ids_near(launch.correlation);
  if (const uint32_t first = launch.correlation / 64 * 64; ids.first != first) ids = {first};
  ids.bits |= uint64_t{1} << launch.correlation % 64;
  latest_id_ = launch.correlation;
  ++launches_;
  calls_since_launch_ = 0;
  kernels_since_time_ += launch.kind == LaunchKind::kKernel && launch.graph == 0 && !launch.unsampled;
}

bool TimeAudit::add(const TimedWork& work, bool recording) {
  const uint32_t id = work.time.correlation;
  const Ids& ids = ids_near(id);
  // The ids wrap around. One that later ones have displaced is given the benefit of the doubt.
  const auto ahead = static_cast<int32_t>(ids.first - id / 64 * 64);
  const bool matched = id != 0 && (ahead == 0 ? (ids.bits >> id % 64 & 1) != 0 : ahead > 0 && ids.bits != 0);
  if (!matched && !recording && id != 0 && static_cast<int32_t>(id - latest_id_) > 0) return false;
  ++times_;
  all_ns_ += duration_ns(work);
  if (matched) {
    kernels_since_time_ = 0;
  } else {
    unmatched_ns_ += duration_ns(work);
    if (duration_ns(work) >= duration_ns(longest_unmatched_)) longest_unmatched_ = work;
  }
  return matched;
}

std::optional<Notice> TimeAudit::missing_times(bool ended) const {
  if (kernels_since_time_ <= (ended ? kMoreThanQueuesHold : kMoreThanBuffersHold)) return {};
  return Notice{
      kNoGpuTimes,
      "CUPTI gave no times for many of the job's kernels, so their steps are timed on the host; use "
      "a CUPTI as new as the GPU, and no other profiler"};
}

std::optional<Notice> TimeAudit::unmatched_times(bool ended) const {
  if ((!ended && times_ < kEnoughTimes) || unmatched_ns_ <= all_ns_ / 100 * kMaterialPercent) return {};
  return Notice{
      "unmatched_times",
      "some of the GPU's work matches no launch, so it is not counted and its time shows as idle: " +
          cause_of(longest_unmatched_)};
}

}  // namespace fastmon::shim
