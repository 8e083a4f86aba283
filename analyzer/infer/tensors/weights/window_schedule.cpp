#include "analyzer/infer/tensors/weights/window_schedule.h"

#include <algorithm>

#include "fastmon/thresholds.h"

namespace fastmon {
namespace {

// Those of foreach kernels are read outside the windows too, for the step finder.
bool shows_window(const Event& event) {
  const auto* operands = event.as<Operands>();
  return operands != nullptr && operands->layout != OperandLayout::kForeach;
}

}  // namespace

bool WindowSchedule::covers(std::span<const Event> events) {
  // A kernel has no operands now and then, where none of its pointers is on the device.
  constexpr int kMostMissedInARow = 3;
  constexpr KernelId kMostKernels = 1 << 20;
  const Launch* launch = nullptr;
  bool any = false;
  for (const Event& event : events) {
    if (const auto* next = event.as<Launch>()) launch = next;
    if (!shows_window(event)) continue;
    any = true;
    if (launch == nullptr || launch->kernel >= kMostKernels) continue;
    has_operands_.resize(std::max<size_t>(has_operands_.size(), launch->kernel + 1));
    has_operands_[launch->kernel] = true;
  }
  const bool first = any && !saw_operands_;
  saw_operands_ |= any;
  if (first || !any) return any;

  int missed = 0;
  CallId unlaunched = 0;
  for (const Event& event : events) {
    // Calls come without their launches once CUPTI has stopped.
    const auto* gemm = event.as<Gemm>();
    if (gemm != nullptr && unlaunched != 0 && unlaunched != gemm->call && missed++ > kMostMissedInARow)
      return false;
    if (gemm != nullptr || event.as<Launch>() != nullptr) unlaunched = gemm != nullptr ? gemm->call : 0;
    if (shows_window(event)) missed = 0;
    launch = event.as<Launch>();
    if (launch == nullptr || launch->kind != LaunchKind::kKernel || launch->call != 0) continue;
    if (launch->kernel < has_operands_.size() && has_operands_[launch->kernel] &&
        missed++ > kMostMissedInARow)
      return false;
  }
  return true;
}

void WindowSchedule::end_step(int64_t launches, bool learnt) {
  launches_in_run_ += launches;
  if (!open_) return;
  launches_in_windows_ += launches;
  launches_ += launches;
  steps_ = std::min(steps_ + 1, threshold::kMostWindowSteps);
  const bool enough =
      launches_ >= threshold::kLeastWindowLaunches && (learnt || steps_ == threshold::kMostWindowSteps);
  // A source that gave no operands in the first step has none to give.
  if (!enough && saw_operands_) return;
  open_ = false;
  fruitless_windows_ += found_news_ ? 0 : 1;
}

void WindowSchedule::reopen() {
  const bool affordable = fruitless_windows_ < threshold::kFreeWindows ||
                          launches_in_windows_ * threshold::kLaunchesPerWindowLaunch < launches_in_run_;
  if (open_ || !saw_operands_ || !affordable || windows_ == threshold::kMostWindows) return;
  open_ = true;
  found_news_ = false;
  ++windows_;
  steps_ = 0;
  launches_ = 0;
}

}  // namespace fastmon
