// What CUPTI's files share.
#pragma once

#include <cupti.h>

#include "nullgpu/common/driver_client.h"

namespace nullgpu {

// Generated from NVIDIA's headers. Null for an unknown number.
const char* status_name(CUptiResult code);
const char* callback_name(CUpti_CallbackDomain domain, uint32_t id);

template <class Out, class Value>
CUptiResult answer(Out* out, Value value) {
  return answer(out, value, CUPTI_ERROR_INVALID_PARAMETER);
}

// callbacks.cpp
// Hooks CUPTI into the driver, or fails as the real one does without a driver.
Driver& attach();
// Tells the driver which calls have a callback or a record now.
void update_traced_calls();
void unsubscribe();

// activity.cpp
bool records_call(Api api, uint32_t id);
void record_call(const ApiCall& call, uint32_t correlation_id);
void record_external_ids(uint32_t correlation_id);
bool records_work(Activity::Kind kind);
void record_work(const Activity& activity, CUcontext context, CUstream stream, Placement placement,
                 uint32_t correlation_id);

}  // namespace nullgpu
