// Places work in time. No thread plays the GPU: work gets its start and end, usually in the future, as soon
// as all that precedes it has them, and whoever waits for it sleeps until then.
#pragma once

#include "nullgpu/driver/driver.h"

namespace nullgpu::timeline {

Stream& create_stream(Context& context, unsigned flags, int priority);

// Blocks while the stream's launch queue is full.
Placement place(Stream& stream, Work&& work);

// Ends the rendezvous that stalls the stream.
void finish(Stream& stream, int64_t end_ns);

// The moment when all that is in the stream now has ended.
std::shared_ptr<Span> mark(Stream& stream);

bool is_idle(const Stream& stream);
bool has_passed(const Span& span);
// Whether all work that waits behind a rendezvous has run, soon enough.
bool drains();

void wait(const Span& span);
void wait(Context& context);

// After a fault, with which their waits fail.
void wake_waiters();

}  // namespace nullgpu::timeline
