// CUPTI can finalize itself in the middle of a job. From 12.6 on it says so. Before that it only falls
// silent, which a harmless driver call shows by getting no callback.
#pragma once

#include <cupti.h>

#include <string>

namespace fastmon::shim {

void watch_cupti_health();

inline bool is_sign_of_health(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  return domain == CUPTI_CB_DOMAIN_DRIVER_API ? id == CUPTI_DRIVER_TRACE_CBID_cuDriverGetVersion
                                              : domain == CUPTI_CB_DOMAIN_STATE;
}

void hear_sign_of_health(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data);

// Makes that driver call, never from a callback. Silence counts only if the call has had its callback before,
// or the job's own launches have ceased to have theirs.
void probe_cupti(bool launches_ceased);

struct CuptiStop {
  int64_t unix_ns = 0;
  std::string cause;
};

// Null while CUPTI works. Any further call would start it again, which is not safe in a running job.
const CuptiStop* cupti_stop();

}  // namespace fastmon::shim
