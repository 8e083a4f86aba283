// Chooses the steps of one rank that keep their detail. Each step's summary leaves some of the 1 KB that a
// step may cost, and detail is paid from what has been saved.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "analyzer/infer/step_observer.h"

namespace fastmon::shim {

class DetailBudget {
 public:
  // Takes every step. Says why it should keep its detail, if so.
  std::optional<std::string_view> choose(const FinishedStep& finished, size_t summary_bytes);

  // For the step that was chosen.
  void pay(size_t detail_bytes);

 private:
  // What a figure usually is, and how far it usually strays.
  class Norm {
   public:
    // How many times the usual the value is, if that is more than `ratio` and than chance; otherwise 0.
    double judge(double value, double ratio, double allowance = 1);

   private:
    double mean_ = 0, spread_ = 0;
    int count_ = 0;
  };

  double oddness(const FinishedStep& finished);

  Norm time_, launches_, memory_;
  double usual_flops_ = 0;
  double oddest_in_debt_ = 0;
  int64_t saved_bytes_ = 0;
  int64_t launches_chosen_ = 0;
  double bytes_per_launch_ = 80;
  int64_t steps_since_detail_ = 0;
};

}  // namespace fastmon::shim
