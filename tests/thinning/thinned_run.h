// Does with a process's events what the shim's writer does, on the clock of the events themselves.
#pragma once

#include <optional>
#include <utility>

#include "analyzer/infer/inference.h"
#include "shim/thin/thinner.h"

namespace fastmon::test {

class ThinnedRun final : public EventSink {
 public:
  explicit ThinnedRun(shim::ThinningOptions options = {})
      : options_(std::move(options)), inference_(Inference::Mode::kLive, options_.step_kernel) {}

  void begin(const ProcessInfo& process) override {
    inference_.tell(thinner_.emplace(process, options_, store));
    inference_.begin(process);
  }

  void add(Event&& event) override {
    constexpr int64_t kFlushEveryNs = 200'000'000;
    // The reader says this of a trace that a kill ended. The shim never got to.
    if (const auto* notice = event.as<Notice>(); notice != nullptr && notice->code == "cut_off") {
      was_killed = true;
      return;
    }
    if (!event.as<GpuTime>()) now_ns_ = std::max(now_ns_, event.time_ns);
    thinner_->add(event);
    inference_.add(std::move(event));
    if (!thinner_->wants_flush() && now_ns_ - flushed_ns_ < kFlushEveryNs) return;
    inference_.poll();
    thinner_->flush(&inference_, (flushed_ns_ = now_ns_) + paused_ns_);
  }

  // The trace as it stands once the job has been quiet for a while.
  std::string pause() {
    constexpr int64_t kWhileNs = 100'000'000'000;
    thinner_->flush(&inference_, now_ns_ + (paused_ns_ += kWhileNs));
    return store.text();
  }

  std::string finish() {
    thinner_->finish(&inference_, now_ns_);
    return store.text();
  }

  shim::MemoryStore store;
  bool was_killed = false;

 private:
  shim::ThinningOptions options_;
  Inference inference_;
  std::optional<shim::Thinner> thinner_;
  int64_t now_ns_ = 0, flushed_ns_ = 0, paused_ns_ = 0;
};

}  // namespace fastmon::test
