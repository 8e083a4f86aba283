#include "shim/capture/cupti_health.h"

#include <atomic>

#include "shim/capture/cupti.h"
#include "shim/capture/driver.h"
#include "shim/record/clock.h"
#include "shim/session.h"

namespace fastmon::shim {
namespace {

std::atomic<const CuptiStop*> first_stop{nullptr};
std::atomic<uint64_t> probes_heard{0};
bool probe_ever_heard = false;  // Guarded by cupti_control.

void note_stop(std::string cause) {
  const auto* stop = new CuptiStop{unix_ns(), std::move(cause)};
  const CuptiStop* none = nullptr;
  if (!first_stop.compare_exchange_strong(none, stop)) delete stop;
}

std::string cause_of(const CUpti_StateData& state) {
  const auto& [result, message] = state.notification;
  const char* name = nullptr;
  cupti.cuptiGetResultString(result, &name);
  std::string cause = name != nullptr ? name : "error " + std::to_string(result);
  if (message != nullptr) cause.append(": ").append(message);
  return cause;
}

}  // namespace

void watch_cupti_health() {
  cupti.cuptiEnableCallback(1, cupti.subscriber, CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR);
  cupti.cuptiEnableCallback(1, cupti.subscriber, CUPTI_CB_DOMAIN_DRIVER_API,
                            CUPTI_DRIVER_TRACE_CBID_cuDriverGetVersion);
}

void hear_sign_of_health(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API) {
    ++probes_heard;
  } else if (id == CUPTI_CBID_STATE_FATAL_ERROR) {
    contained([&] { note_stop(cause_of(*static_cast<const CUpti_StateData*>(data))); });
  }
}

void probe_cupti(bool launches_ceased) {
  const uint64_t before = probes_heard;
  if (driver_version() == 0) return;
  if (probes_heard != before) {
    probe_ever_heard = true;
  } else if (probe_ever_heard || launches_ceased) {
    note_stop("it gave no reason");
  }
}

const CuptiStop* cupti_stop() { return first_stop; }

}  // namespace fastmon::shim
