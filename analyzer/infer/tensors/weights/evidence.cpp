#include "analyzer/infer/tensors/weights/evidence.h"

#include <algorithm>

namespace fastmon {

void Evidence::add(Update update) {
  update.step = step;
  Update* holder = range_holding(updates, update.address);
  if (!update.sized && holder != nullptr && holder->sized) {
    // Weight decay may show a weight's extent, where the kernel that applies its gradient does not.
    holder->from_gradients |= update.from_gradients && (update.only_target || update.by_optimizer_kernel);
    return;
  }
  if (!update.sized) {
    const auto next = updates.upper_bound(update.address);
    if (next != updates.end() && next->second.sized) {
      update.bytes = std::min(update.bytes, static_cast<int64_t>(next->first - update.address));
    }
  }

  auto overlap = updates.lower_bound(holder != nullptr ? holder->address : update.address);
  for (; overlap != updates.end() && overlap->first < update.end(); overlap = updates.erase(overlap)) {
    const Update& old = overlap->second;
    update.from_gradients |= old.from_gradients && (old.sized || old.only_target || old.by_optimizer_kernel);
    if (old.sized != update.sized) continue;  // A known extent replaces a guess.
    const Address end = std::max(update.end(), old.end());
    update.address = std::min(update.address, old.address);
    update.bytes = static_cast<int64_t>(end - update.address);
    if (old.type != DataType::kUnknown) update.type = old.type;
    update.by_optimizer_kernel |= old.by_optimizer_kernel;
    update.from_host &= old.from_host;
    update.by_gather |= old.by_gather;
    update.follows_weight |= old.follows_weight;
    update.only_target |= old.only_target;
  }
  updates.emplace(update.address, update);
}

Slice* Evidence::slice_holding(Address address) {
  const auto after = live_slices.upper_bound(address);
  if (after == live_slices.begin()) return nullptr;
  Slice& slice = slices[std::prev(after)->second];
  return address < slice.end() ? &slice : nullptr;
}

void Evidence::forget(const Allocation& allocation) {
  live_slices.erase(live_slices.lower_bound(allocation.address), live_slices.lower_bound(allocation.end()));
  updates.erase(updates.lower_bound(allocation.address), updates.lower_bound(allocation.end()));
  treatments.erase(treatments.lower_bound(allocation.address), treatments.lower_bound(allocation.end()));
}

void Evidence::forget_before(int64_t first_step) {
  std::erase_if(live_slices, [&](const auto& entry) { return slices[entry.second].step < first_step; });
  std::erase_if(updates, [&](const auto& entry) { return entry.second.step < first_step; });
}

}  // namespace fastmon
