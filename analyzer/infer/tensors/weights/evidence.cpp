#include "analyzer/infer/tensors/weights/evidence.h"

#include <algorithm>

namespace fastmon {

void Evidence::add(Update update) {
  const Update* holder = range_holding(updates, update.address);
  if (!update.sized && holder != nullptr && holder->sized) return;
  if (!update.sized) {
    const auto next = updates.upper_bound(update.address);
    if (next != updates.end() && next->second.sized) {
      update.bytes = std::min(update.bytes, static_cast<int64_t>(next->first - update.address));
    }
  }

  auto overlap = updates.lower_bound(holder != nullptr ? holder->address : update.address);
  for (; overlap != updates.end() && overlap->first < update.end(); overlap = updates.erase(overlap)) {
    const Update& old = overlap->second;
    if (old.sized != update.sized) continue;  // A known extent replaces a guess.
    const Address end = std::max(update.end(), old.end());
    update.address = std::min(update.address, old.address);
    update.bytes = static_cast<int64_t>(end - update.address);
    if (old.type != DataType::kUnknown) update.type = old.type;
    update.by_optimizer_kernel |= old.by_optimizer_kernel;
    update.from_host &= old.from_host;
    update.by_gather |= old.by_gather;
    update.follows_weight |= old.follows_weight;
  }
  updates.emplace(update.address, update);
}

void Evidence::forget(const Allocation& allocation) {
  live_slices.erase(live_slices.lower_bound(allocation.address), live_slices.lower_bound(allocation.end()));
  updates.erase(updates.lower_bound(allocation.address), updates.lower_bound(allocation.end()));
}

}  // namespace fastmon
