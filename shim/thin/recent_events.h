// The events of the latest steps, kept until their times show whether one deserves its detail.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "analyzer/infer/work/timeline.h"
#include "fastmon/events.h"

namespace fastmon::shim {

class RecentEvents {
 public:
  template <typename Kind>
  void add(const Event& event, const Kind& what) {
    static_assert(std::is_trivially_copyable_v<Kind>);
    if (static_cast<size_t>(end_ - next_) < sizeof(Head) + sizeof what) [[unlikely]]
      turn_page();
    const Head head{event.time_ns, event.thread, event.device, event.phase,
                    static_cast<uint8_t>(event.what.index())};
    std::memcpy(next_, &head, sizeof head);
    std::memcpy(next_ + sizeof head, &what, sizeof what);
    next_ += sizeof head + sizeof what;
    if constexpr (!std::is_same_v<Kind, GpuTime>) latest_ns_ = std::max(latest_ns_, event.time_ns);
  }

  // It is given every event after that time.
  void begin_after(int64_t time_ns) { lost_until_ns_ = time_ns; }

  // Whether it has every event from then on.
  bool reaches(int64_t time_ns) const { return time_ns > lost_until_ns_; }

  // Makes room, so that the memory in use stays small and warm.
  void forget_before(int64_t time_ns);

  // The device's host events in that span, and the GPU times of their launches.
  void replay(int device, TimeSpan host, const std::function<void(const Event&)>& take) const;

 private:
  struct Head {
    int64_t time_ns;
    uint32_t thread;
    int16_t device;
    Phase phase;
    uint8_t kind;
  };

  struct Page {
    std::array<std::byte, size_t{64} << 10> bytes;
    size_t used;
    int64_t latest_ns;  // Of the host events up to its end.
  };

  void turn_page();
  void drop_oldest();

  std::deque<std::unique_ptr<Page>> pages_;
  std::vector<std::unique_ptr<Page>> spare_;
  std::byte *next_ = nullptr, *end_ = nullptr;
  int64_t latest_ns_ = 0, lost_until_ns_ = INT64_MAX;
};

}  // namespace fastmon::shim
