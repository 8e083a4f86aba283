// The client's activity buffers. As in CUDA 13, each thread fills its own. A record enters its buffer when
// the work is launched, and the buffer goes back to the client, from a worker or a flush, once all its work
// has ended.
#pragma once

#include "nullgpu/cupti/tool.h"

namespace nullgpu::buffers {

// The size of a record of this kind in a buffer, or zero for a kind that is never written.
size_t record_bytes(CUpti_ActivityKind kind);

// Times in the record are on the monotonic clock; `pending` supplies them later if they are not known yet.
void append(const void* record, size_t bytes, int64_t end_ns, std::shared_ptr<Span> pending = nullptr);

void flush(bool forced);

}  // namespace nullgpu::buffers
