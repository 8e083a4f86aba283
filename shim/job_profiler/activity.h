// CUPTI's activity API has one client. The job's profiler gets it from its first call, until it has turned
// off every kind of record and had every buffer back. Only the GPU's times are lost meanwhile.
#pragma once

#include <cupti.h>

namespace fastmon::shim {

bool job_has_activity();

// The job has asked CUPTI for its records.
void note_job_flush();

// For a trace that begins while it has.
void mark_open_gap();

// For the writer, in each round.
void resume_if_job_is_done();

// The caller holds cupti_control.
namespace job_activity {

// Before any call that sets the activity API up.
void take();

// Before a kind is enabled, and after it is disabled. The first says whether the job had it on already.
bool enable(CUpti_ActivityKind kind);
void disable(CUpti_ActivityKind kind);

// What cuptiFinalize does to its client. The real one would end the shim's work for good, as CUPTI can
// crash when it is started again in a job with CUDA graphs.
void finalize();

CUptiResult register_clock(CUpti_TimestampCallbackFunc clock);

// The job needs CUPTI itself to be on its clock. The shim then times nothing more.
void hand_over_clock();

}  // namespace job_activity
}  // namespace fastmon::shim
