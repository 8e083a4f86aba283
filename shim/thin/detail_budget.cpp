#include "shim/thin/detail_budget.h"

#include <algorithm>
#include <cmath>

namespace fastmon::shim {
namespace {

// With the snapshots, a step costs under 1 KB. One whose summary is longer than that still earns a little.
constexpr int64_t kStepBytes = 900, kLeastEarnedBytes = 100;
constexpr int64_t kMostSavedBytes = 16 << 20;
// An unusual step cannot wait until it has been saved for.
constexpr int64_t kOverdraftBytes = 64 << 10;
constexpr int64_t kLeastStepsBetweenSamples = 100;

constexpr int kStepsToLearn = 3, kStepsRemembered = 32;

}  // namespace

double DetailBudget::Norm::judge(double value, double ratio, double allowance) {
  constexpr double kSpreads = 6;
  const double limit = mean_ * ratio * allowance + kSpreads * spread_,
               floor = mean_ / ratio - kSpreads * spread_;
  const bool learnt = count_ >= kStepsToLearn;
  const double oddness = !learnt || (value <= limit && value >= floor) ? 0 : (value + 1) / (mean_ + 1);
  // One stall must not hide the next, but a lasting change becomes the norm.
  if (learnt) value = std::min(value, limit + 1);
  count_ = std::min(count_ + 1, kStepsRemembered);
  if (count_ > 1) spread_ += (std::abs(value - mean_) - spread_) / count_;
  mean_ += (value - mean_) / count_;
  return oddness;
}

// 0 for a usual step. A longer batch may take more time and memory.
double DetailBudget::oddness(const FinishedStep& finished) {
  constexpr double kSlower = 1.5, kOther = 1.1;
  // A busy host delays a step by this much now and then.
  constexpr double kHiccupNs = 10e6;
  const Step& step = finished.step;
  const double flops = 1 + static_cast<double>(step.flops.gemm) + static_cast<double>(step.flops.conv) +
                       static_cast<double>(step.flops.attention);
  usual_flops_ += (flops - usual_flops_) / (usual_flops_ == 0 ? 1 : kStepsRemembered);
  const double work = std::max(1.0, flops / usual_flops_);
  const double slow =
      time_.judge(static_cast<double>(step.end_ns - step.start_ns) + kHiccupNs, kSlower, work);
  const double full =
      memory_.judge(static_cast<double>(finished.tensors.peak_allocated_bytes + 1), kOther, work);
  const double other = launches_.judge(static_cast<double>(step.launches), kOther);
  return std::max({slow > 1 ? slow : 0, full > 1 ? full : 0, other > 0 ? std::max(other, 1 / other) : 0,
                   finished.tensors.allocator_retries > 0 ? kSlower : 0});
}

std::optional<std::string_view> DetailBudget::choose(const FinishedStep& finished, size_t summary_bytes) {
  const Step& step = finished.step;
  const int64_t earned = std::max(kStepBytes - static_cast<int64_t>(summary_bytes), kLeastEarnedBytes);
  saved_bytes_ = std::min(saved_bytes_ + earned, kMostSavedBytes);
  if (saved_bytes_ >= 0) oddest_in_debt_ = 0;
  ++steps_since_detail_;
  if (step.warmup || step.partial) return std::nullopt;

  launches_chosen_ = std::max<int64_t>(step.launches, 1);
  const double odd = oddness(finished);
  // The debt stays small, as a step can be twice as odd as all before it only a few times.
  if (odd > 0 && (saved_bytes_ > -kOverdraftBytes || odd > 2 * oddest_in_debt_)) {
    oddest_in_debt_ = std::max(oddest_in_debt_, odd);
    return "unusual";
  }
  const bool affordable =
      static_cast<double>(saved_bytes_) >= bytes_per_launch_ * static_cast<double>(launches_chosen_);
  if (affordable && !step.unsampled && steps_since_detail_ >= kLeastStepsBetweenSamples) return "sample";
  return std::nullopt;
}

void DetailBudget::pay(size_t detail_bytes) {
  saved_bytes_ -= static_cast<int64_t>(detail_bytes);
  bytes_per_launch_ = static_cast<double>(detail_bytes) / static_cast<double>(launches_chosen_);
  steps_since_detail_ = 0;
}

}  // namespace fastmon::shim
