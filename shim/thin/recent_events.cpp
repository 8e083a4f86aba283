#include "shim/thin/recent_events.h"

#include <unordered_set>

namespace fastmon::shim {
namespace {

constexpr size_t kMostPages = 160;

// Sets the event's kind and fields from the bytes, and gives their number.
size_t read_payload(uint8_t kind, const std::byte* bytes, Event& event) {
  static constexpr auto kReaders = []<typename... Kinds>(std::type_identity<std::variant<Kinds...>>) {
    return std::array{+[](const std::byte* from, Event& into) -> size_t {
      if constexpr (std::is_trivially_copyable_v<Kinds>)
        std::memcpy(&into.what.emplace<Kinds>(), from, sizeof(Kinds));
      return sizeof(Kinds);
    }...};
  }(std::type_identity<decltype(Event::what)>{});
  return kReaders[kind](bytes, event);
}

}  // namespace

void RecentEvents::turn_page() {
  if (!pages_.empty()) {
    pages_.back()->used = static_cast<size_t>(next_ - pages_.back()->bytes.data());
    pages_.back()->latest_ns = latest_ns_;
  }
  if (pages_.size() == kMostPages) drop_oldest();
  if (spare_.empty()) spare_.push_back(std::make_unique<Page>());
  Page& page = *pages_.emplace_back(std::move(spare_.back()));
  spare_.pop_back();
  next_ = page.bytes.data();
  end_ = next_ + page.bytes.size();
}

void RecentEvents::drop_oldest() {
  lost_until_ns_ = pages_.front()->latest_ns;
  spare_.push_back(std::move(pages_.front()));
  pages_.pop_front();
}

void RecentEvents::forget_before(int64_t time_ns) {
  while (pages_.size() > 1 && pages_.front()->latest_ns < time_ns) drop_oldest();
}

void RecentEvents::replay(int device, TimeSpan host, const std::function<void(const Event&)>& take) const {
  std::unordered_set<uint32_t> launched;
  Event event;
  for (const std::unique_ptr<Page>& page : pages_) {
    const std::byte* const end = page == pages_.back() ? next_ : page->bytes.data() + page->used;
    for (const std::byte* at = page->bytes.data(); at < end;) {
      Head head{};
      std::memcpy(&head, at, sizeof head);
      at += sizeof head + read_payload(head.kind, at + sizeof head, event);
      const auto* time = event.as<GpuTime>();
      const bool belongs = time != nullptr ? launched.contains(time->correlation)
                                           : head.time_ns >= host.start_ns && head.time_ns <= host.end_ns;
      if (head.device != device || !belongs) continue;
      if (const auto* launch = event.as<Launch>()) launched.insert(launch->correlation);
      event.time_ns = head.time_ns;
      event.thread = head.thread;
      event.device = head.device;
      event.phase = head.phase;
      take(event);
    }
  }
}

}  // namespace fastmon::shim
