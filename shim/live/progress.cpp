#include "shim/live/progress.h"

#include <algorithm>

namespace fastmon::shim {
namespace {

double seconds(int64_t ns) { return static_cast<double>(ns) / 1e9; }

}  // namespace

bool Progress::add(const Step& step) {
  if (steps_++ == 0) first_start_ns_ = step.start_ns;
  latest_ns_ = step.end_ns - step.start_ns;
  end_ns_ = step.end_ns;
  warming_up_ = settings_.warmup_steps ? steps_ <= *settings_.warmup_steps : step.warmup;
  if (!warming_up_ && !step.partial) {
    if (steady_steps_++ == 0) steady_start_ns_ = step.start_ns;
    steady_ns_ += latest_ns_;
  }

  const Interval& interval = settings_.log_interval;
  if (step.partial) return false;
  if (interval.steps > 0) return (settings_.start_step + steps_) % interval.steps == 0;
  if (warming_up_ || (last_line_ns_ && end_ns_ - *last_line_ns_ < interval.time_ns)) return false;
  last_line_ns_ = end_ns_;
  return true;
}

StepFacts Progress::facts(std::optional<double> mean_tokens) const {
  StepFacts facts{.number = settings_.start_step + steps_,
                  .step_s = seconds(latest_ns_),
                  .elapsed_s = seconds(end_ns_ - first_start_ns_)};
  if (warming_up_ || steady_steps_ == 0) return facts;
  const auto steady_steps = static_cast<double>(steady_steps_);
  facts.average_s = seconds(steady_ns_) / steady_steps;

  std::optional<double> total_steps = settings_.total_steps;
  if (!total_steps && settings_.total_tokens && mean_tokens > 0) {
    total_steps = static_cast<double>(*settings_.total_tokens) / mean_tokens.value_or(1);
  }
  if (total_steps) {
    // The steps to come will have their evaluations and checkpoints too.
    const double pace_s = seconds(end_ns_ - steady_start_ns_) / steady_steps;
    constexpr double kCenturyS = 3.2e9;
    facts.remaining_s =
        std::clamp((*total_steps - static_cast<double>(facts.number)) * pace_s, 0.0, kCenturyS);
  }
  return facts;
}

}  // namespace fastmon::shim
