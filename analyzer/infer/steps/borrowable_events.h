// A list of events that a Rehearsal borrows, since a copy would double the largest part of the shim's memory.
#pragma once

#include <memory>
#include <vector>

#include "fastmon/events.h"

namespace fastmon {

// A copy shares the events. It may change only their phases, which it puts back when it ends.
class BorrowableEvents {
 public:
  BorrowableEvents() = default;
  BorrowableEvents(BorrowableEvents&&) noexcept = default;

  BorrowableEvents(const BorrowableEvents& lender) : events_(lender.events_) {
    lenders_phases_.reserve(events_->size());
    for (const Event& event : *events_) lenders_phases_.push_back(event.phase);
  }

  ~BorrowableEvents() {
    for (size_t at = 0; at < lenders_phases_.size(); ++at) (*events_)[at].phase = lenders_phases_[at];
  }

  bool borrowed() const { return events_.use_count() > 1; }

  std::vector<Event>& operator*() const { return *events_; }
  std::vector<Event>* operator->() const { return events_.get(); }

 private:
  std::shared_ptr<std::vector<Event>> events_ = std::make_shared<std::vector<Event>>();
  std::vector<Phase> lenders_phases_;
};

}  // namespace fastmon
