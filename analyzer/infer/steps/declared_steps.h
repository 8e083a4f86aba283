// Cuts steps after a kernel that the user named.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "analyzer/infer/steps/annotated_steps.h"

namespace fastmon {

// An optimizer launches its kernel many times, so a step ends with the last launch before the next matrix
// matmul; in a job with no matmul that is known, before the next other kernel.
class DeclaredSteps {
 public:
  DeclaredSteps(Backlog& backlog, const KernelTable& kernels, std::string name_part, bool from_start)
      : backlog_(backlog),
        cutter_(backlog),
        kernels_(kernels),
        name_part_(std::move(name_part)),
        from_start_(from_start) {}

  void add(Event&& event);
  void make_room();
  void flush();
  std::string method() const;

 private:
  void end_step();

  Backlog& backlog_;
  AnnotatedSteps cutter_;
  const KernelTable& kernels_;
  const std::string name_part_;
  const bool from_start_;
  std::set<uint32_t> graphs_;    // Those that hold the kernel.
  std::optional<uint64_t> end_;  // Of the open step, unless the kernel comes again.
  bool matmul_seen_ = false;
};

}  // namespace fastmon
