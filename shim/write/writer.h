// The writer thread: it merges the records, makes events of them, and hands those to the trace and to
// inference.
#pragma once

#include "shim/record/buffers.h"
#include "shim/settings.h"
#include "shim/write/launch.h"
#include "shim/write/mailbox.h"

namespace fastmon::shim {

struct WriterStart {
  Buffers& buffers;
  Mailbox& mailbox;
  const Settings& settings;
  LaunchFacts launch;
  int64_t unix_ns;
};

// Returns when the mailbox has asked it to stop and the trace is finished.
void run_writer(const WriterStart& start) noexcept;

}  // namespace fastmon::shim
