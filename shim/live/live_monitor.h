// Runs inference on the writer thread while the job runs. If it fails, the trace goes on without it.
#pragma once

#include "analyzer/infer/inference.h"
#include "shim/settings.h"
#include "shim/write/launch.h"

namespace fastmon::shim {

class LiveMonitor {
 public:
  LiveMonitor(const RunPlace& place, const Settings&) { inference_.begin(place.process); }

  void add(Event&& event) { inference_.add(std::move(event)); }
  void poll() { inference_.poll(); }
  void finish() {}

  bool wants_operands() const { return inference_.wants_operands(); }

 private:
  Inference inference_{Inference::Mode::kLive};
};

}  // namespace fastmon::shim
