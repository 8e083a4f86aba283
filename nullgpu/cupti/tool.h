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
void announce_fatal_error(CUptiResult result, const char* message);

// activity.cpp
void finalize();
bool buffer_is_on_host();
bool records_any_call();
bool records_call(Api api, uint32_t id);
void record_call(const ApiCall& call, uint32_t correlation_id);
void record_external_ids(uint32_t correlation_id);
bool records_work(const Activity& activity);
void record_work(const Activity& activity, CUcontext context, CUstream stream, Placement placement,
                 uint32_t correlation_id);
// Ends a call. If it replayed a graph that is traced as a whole, that gets its record.
void record_replay();

}  // namespace nullgpu
