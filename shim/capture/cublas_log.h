// GEMM shapes from cuBLASLt's own log, for a copy that is linked statically. FASTMON_CUBLAS_LOG=1 asks for
// it.
#pragma once

#include "fastmon/events.h"

namespace fastmon::shim {

// Points the log at a file of the shim's. Call before the job runs, since cuBLASLt reads its settings once.
void request_cublas_log();

// Takes back a parent's request in a process that the shim does not record, where nobody would empty the
// file.
void withdraw_cublas_log();

// Call at each launch, with the wrapped call that makes it, or 0. Records the matmuls that this thread has
// logged since its last launch, unless a wrapper has. Returns the call that the launch belongs to.
CallId claim_logged_gemms(CallId wrapped_call, int device);

}  // namespace fastmon::shim
