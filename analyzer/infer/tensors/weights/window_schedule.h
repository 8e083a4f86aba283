// When the kernels' operands are read. They cost the job time, so they are read only in windows: one from the
// start, and another, within a budget, whenever the work changes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fastmon/events.h"

namespace fastmon {

class WindowSchedule {
 public:
  bool is_open() const { return open_; }

  // Whether operands were read throughout these events. The job runs ahead of inference, so a window opens
  // and closes some time after it was asked to, amid a step.
  bool covers(std::span<const Event> events);

  // `learnt`: the count of the weights has held, and no work is left to cover.
  void end_step(int64_t launches, bool learnt);

  // Does nothing while the budget is spent.
  void reopen();

  // The window has changed the count, so it does not weigh on the budget.
  void found_news() { found_news_ = true; }

 private:
  bool open_ = true, found_news_ = false, saw_operands_ = false;
  int steps_ = 0, windows_ = 1, fruitless_windows_ = 0;
  int64_t launches_ = 0, launches_in_windows_ = 0, launches_in_run_ = 0;
  std::vector<bool> has_operands_;  // By kernel.
};

}  // namespace fastmon
