// CUPTI has one subscriber. The shim stays it, and passes on the callbacks that the job's profiler asks for.
#pragma once

#include <cupti.h>

namespace fastmon::shim {

// What the shim subscribes with.
void CUPTIAPI on_callback(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data);

// cuptiEnableCallback for the shim's own needs. It leaves on what the job wants.
CUptiResult CUPTIAPI enable_own_callback(uint32_t enable, CUpti_SubscriberHandle subscriber,
                                         CUpti_CallbackDomain domain, CUpti_CallbackId id);

// The subscription lasts for as long as the job shares it.
void end_own_subscription();

// CUPTI has finalized itself, so a profiler that the job starts later subscribes as it would alone.
void forget_subscription();

// Spans a question of the shim's to the driver, which is none of the job's calls.
class OwnDriverCall {
 public:
  OwnDriverCall();
  ~OwnDriverCall();
  OwnDriverCall(const OwnDriverCall&) = delete;
  OwnDriverCall& operator=(const OwnDriverCall&) = delete;
};

// CUPTI hangs if it is flushed from there.
bool in_resource_callback();

namespace job_callbacks {

// False if the shim has no subscription to share.
bool subscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void* data, CUptiResult& result);
bool is_shared(CUpti_SubscriberHandle handle);
CUptiResult unsubscribe();

CUptiResult enable(bool on, CUpti_CallbackDomain domain, CUpti_CallbackId id);
CUptiResult enable_domain(bool on, CUpti_CallbackDomain domain);
CUptiResult enable_all_domains(bool on);

}  // namespace job_callbacks
}  // namespace fastmon::shim
