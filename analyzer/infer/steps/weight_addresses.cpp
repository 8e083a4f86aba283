#include "analyzer/infer/steps/weight_addresses.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace fastmon::steps {
namespace {

// A sample is evidence enough.
constexpr size_t kMostTensors = 1 << 15, kMostSets = 64;

// A shape or two may follow the batch, as in a contrastive loss.
bool mostly_equal(const std::vector<uint32_t>& a, const std::vector<uint32_t>& b) {
  std::vector<uint32_t> common;
  std::ranges::set_intersection(a, b, std::back_inserter(common));
  return a.size() == b.size() && 4 * common.size() >= 3 * a.size();
}

}  // namespace

void WeightAddresses::free(Address address, int64_t bytes) {
  frees_seen_ = true;
  for (auto at = tensors_.lower_bound(address);
       at != tensors_.end() && std::cmp_less(at->first - address, bytes); at = tensors_.erase(at)) {
    if (WeightSet* set = find_set(at->second.set)) --set->live_tensors;
  }
}

WeightAddresses::Tensor* WeightAddresses::add(Address address) {
  if (address == 0 || (tensors_.size() >= kMostTensors && !tensors_.contains(address))) return nullptr;
  return &tensors_[address];
}

WeightAddresses::Use WeightAddresses::use(Address address, uint32_t shape) {
  const auto found = tensors_.find(address);
  if (found == tensors_.end()) return {};
  Tensor& tensor = found->second;
  if (tensor.shape == 0) tensor.shape = shape;
  if (tensor.shape != shape) return {};
  if (tensor.weight == 0) {
    tensor.weight = ++weights_;
    const auto source = tensors_.find(tensor.cast_from);
    if (source != tensors_.end() && source->second.weight == 0) source->second.weight = ++weights_;
  }
  return {tensor.weight, std::exchange(tensor.pass, pass_) == pass_};
}

uint64_t WeightAddresses::weight_at(Address address) const {
  const auto found = tensors_.find(address);
  return found == tensors_.end() ? 0 : found->second.weight;
}

void WeightAddresses::note_cast(Address copy, Address source) {
  if (!frees_seen_) return;
  add(source);
  if (Tensor* tensor = add(copy)) tensor->cast_from = source;
}

uint64_t WeightAddresses::weight_in(Address address, int64_t bytes) const {
  // Without the frees, any address may since have passed to another tensor.
  if (!frees_seen_ || address == 0) return 0;
  for (auto at = tensors_.lower_bound(address);
       at != tensors_.end() && std::cmp_less(at->first - address, bytes); ++at) {
    if (at->second.weight != 0) return at->second.weight;
  }
  return 0;
}

WeightAddresses::WeightSet* WeightAddresses::find_set(uint32_t number) {
  if (number == 0) return nullptr;
  const auto found = std::ranges::find(sets_, number, &WeightSet::number);
  return found == sets_.end() ? nullptr : &*found;
}

WeightAddresses::WeightSet* WeightAddresses::set_with_like_shapes(const std::vector<uint32_t>& shapes,
                                                                  bool addresses_differ) {
  WeightSet* alike = nullptr;
  for (WeightSet& set : std::views::reverse(sets_)) {
    if (addresses_differ && (set.known_by_address || set.live_tensors > 0)) continue;
    if (set.shapes == shapes) return &set;
    if (alike == nullptr && mostly_equal(set.shapes, shapes)) alike = &set;
  }
  return alike;
}

uint32_t WeightAddresses::set_at(Address address) const {
  const auto found = tensors_.find(address);
  return found == tensors_.end() ? 0 : found->second.set;
}

uint32_t WeightAddresses::weight_set(uint32_t known, std::vector<Address> written,
                                     const std::vector<uint32_t>& shapes) {
  std::erase_if(written, [&](Address address) { return !tensors_.contains(address); });
  WeightSet* set = find_set(known);
  if (set != nullptr) set->known_by_address = true;
  if (set == nullptr) set = set_with_like_shapes(shapes, !written.empty());
  if (set == nullptr) {
    if (sets_.size() == kMostSets) sets_.erase(sets_.begin());
    set = &sets_.emplace_back(WeightSet{.number = ++sets_made_});
  }
  set->shapes = shapes;
  for (const Address address : written) {
    Tensor* const tensor = add(address);
    if (tensor == nullptr || find_set(tensor->set) != nullptr) continue;
    tensor->set = set->number;
    ++set->live_tensors;
  }
  const auto at = sets_.begin() + (set - sets_.data());
  std::rotate(at, at + 1, sets_.end());
  return sets_.back().number;
}

}  // namespace fastmon::steps
