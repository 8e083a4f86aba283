// Routes the job's system calls on files through the overlay.
#pragma once

#include "estimate/guard/call.h"
#include "estimate/guard/overlay.h"

namespace fastmon::guard {

// With `keeps_fastmon_files`, what the shim's threads and the fastmon command write is real.
void add_file_routes(Routes& routes, Overlay& overlay, ScratchLimit& limit, bool keeps_fastmon_files);

// In a process that is filtered already: what it inherited open for writing now leads into the overlay, or
// nowhere. The standard streams stay.
void detach_inherited_descriptors();

}  // namespace fastmon::guard
