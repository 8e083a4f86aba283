#include "analyzer/infer/steps/declared_steps.h"

#include <utility>

namespace fastmon {

void DeclaredSteps::add(Event&& event) {
  bool named = false, matmul = event.as<Gemm>() || event.as<Convolution>() || event.as<Attention>();
  bool other_kernel = false;
  if (const auto* launch = event.as<Launch>()) {
    const KernelInfo& kernel = kernels_[launch->kernel];
    named = kernel.name.find(name_part_) != std::string::npos || kernel.short_name == name_part_;
    if (launch->kind == LaunchKind::kGraph) {
      named = graphs_.contains(launch->graph);
      matmul = true;
    } else if (launch->graph != 0) {
      if (std::exchange(named, false)) graphs_.insert(launch->graph);
    } else {
      matmul = kernel.multiplies;
      other_kernel = launch->kind == LaunchKind::kKernel && !named;
    }
  }

  if (end_ && (matmul || (other_kernel && !matmul_seen_))) end_step();
  if (matmul && !std::exchange(matmul_seen_, true) && backlog_.steps() == 0) {
    backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kStartup});
  }
  const bool its_operands = event.as<Operands>() && end_ == backlog_.end_event();
  backlog_.add(std::move(event));
  if (named || its_operands) end_ = backlog_.end_event();
}

void DeclaredSteps::end_step() {
  // A profiler may have started anywhere in its first step.
  cutter_.end_step_at(std::exchange(end_, {}).value_or(backlog_.end_event()),
                      !from_start_ && backlog_.steps() == 0);
}

void DeclaredSteps::make_room() {
  if (matmul_seen_ || end_ || backlog_.steps() > 0) return cutter_.make_room();
  backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kStartup});
}

void DeclaredSteps::flush() {
  if (end_) end_step();
  if (backlog_.mid_step()) cutter_.end_step_at(backlog_.end_event(), true);
  backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kRest});
}

std::string DeclaredSteps::method() const {
  return backlog_.steps() > 0 ? "declared with --step-kernel " + name_part_
                              : "no kernel that was launched has \"" + name_part_ + "\" in its name";
}

}  // namespace fastmon
