// Which of the framework's and the profiler's marked spans are open. The shim reports a span's end when it
// comes, and an importer states it at the start; both look the same from here.
#pragma once

#include <cstdint>

#include "fastmon/events.h"

namespace fastmon::steps {

// The outermost open span of one kind.
class OpenSpan {
 public:
  bool is_open() const { return depth_ > 0; }
  bool has_held_another() const { return is_open() && held_another_; }
  uint32_t thread() const { return thread_; }
  int64_t start_ns() const { return start_ns_; }
  int64_t end_ns() const { return end_ns_; }

  // True if the outermost span begins or ends with it.
  bool add(const Event& event, const Annotation& mark) {
    if (mark.ends) {
      if (!is_open() || event.thread != thread_) return false;
      held_another_ = true;
      return --depth_ == 0;
    }
    if (!is_open() || mark.end_ns > end_ns_) {
      const bool begins = !is_open();
      *this = {};
      depth_ = 1;
      thread_ = event.thread;
      start_ns_ = event.time_ns;
      end_ns_ = mark.end_ns == Annotation::kOpen ? INT64_MAX : mark.end_ns;
      return begins;
    }
    if (mark.end_ns == Annotation::kOpen && event.thread == thread_) ++depth_;
    return false;
  }

  // True if its stated end has now passed.
  bool expire(int64_t time_ns) {
    if (!is_open() || time_ns <= end_ns_) return false;
    depth_ = 0;
    return true;
  }

  void abandon() { depth_ = 0; }

 private:
  int64_t depth_ = 0, start_ns_ = 0, end_ns_ = 0;
  uint32_t thread_ = 0;
  bool held_another_ = false;
};

}  // namespace fastmon::steps
