#include "analyzer/infer/tensors/weights/weight_list.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace fastmon {
namespace {

class Lister {
 public:
  Lister(const Evidence& evidence, const Exchanges& exchanges, LiveAllocations& live)
      : evidence_(evidence), exchanges_(exchanges), live_(live) {
    std::map<DataType, int64_t> bytes;
    for (const auto& [address, id] : evidence.live_slices) {
      const Slice& slice = evidence.slices[id];
      if (is_floating(slice.type)) bytes[slice.type] += slice.bytes;
    }
    if (!bytes.empty())
      usual_type_ = std::ranges::max_element(bytes, {}, [](auto& entry) { return entry.second; })->first;
    for (const Use& use : evidence.uses) {
      any_shard_used_ |= evidence.slices[use.slice].gathered_over != 0;
      if (use.rows == 0) continue;
      outputs_.insert(use.rows);
      sides_.insert({use.rows, use.columns});
    }
    for (const auto& [address, update] : evidence.updates) {
      const bool of_weights = evidence.live_slices.contains(address) && update.bytes > kSmallestAllocation;
      any_sized_ |= of_weights && update.sized;
      any_optimizer_kernel_ |= of_weights && update.by_optimizer_kernel;
    }
  }

  WeightList list() {
    for (const auto& [address, update] : evidence_.updates) {
      if (is_of_weights(update)) add_trainable(update);
    }
    add_frozen();
    for (auto& [id, weight] : weights_) {
      list_.padded |= weight.shards > 1 && weight.uses.size() > 1;
      if (weight.elements > 0) list_.weights.push_back(std::move(weight));
    }
    return std::move(list_);
  }

 private:
  // A pointer among an unknown kernel's arguments may only be read; so it counts where the kernel is an
  // optimizer's, or where nothing else updates anything. A lone number may be a loss scale.
  bool is_of_weights(const Update& update) const {
    if (update.follows_weight) return false;
    if (update.type != DataType::kUnknown && !is_floating(update.type)) return false;
    if (update.by_optimizer_kernel) return true;
    if (!update.sized) return !any_sized_ && !any_optimizer_kernel_ && update.bytes > kSmallestAllocation;
    return update.bytes > 8 || !any_optimizer_kernel_;
  }

  Weight describe(SliceId id, DataType hint) const {
    const Slice& slice = evidence_.slices[id];
    Weight weight{id, range_holding(live_, slice.address)};
    for (const DataType type : {weight.allocation->type, slice.type, hint}) {
      if (is_floating(type)) weight.type = type;
    }
    weight.shards = exchanges_.group_of(slice.gathered_over).size;
    const auto& uses = evidence_.uses_by_slice;
    for (auto use = uses.lower_bound({id, 0}); use != uses.end() && use->first.first == id; ++use) {
      weight.uses.push_back(use->second);
    }
    return weight;
  }

  // A checkpoint gathers the optimizer's state too, a tensor at a time, and computes nothing with it.
  bool is_only_saved(const Weight& weight) const {
    return any_shard_used_ && weight.shards > 1 && weight.uses.empty() &&
           !evidence_.slices[weight.slice].gathered_with_others;
  }

  void add_trainable(const Update& update) {
    const auto& slices = evidence_.live_slices;
    auto slice = slices.lower_bound(update.address);
    const auto last = slices.lower_bound(update.end());
    // The update may be of one view in a flat shard that is read whole.
    if (slice != slices.begin() && (slice == last || slice->first != update.address)) {
      const Slice& before = evidence_.slices[std::prev(slice)->second];
      if (before.address + static_cast<Address>(before.bytes) >= update.end()) --slice;
    }
    const bool flat = slice != last && std::next(slice) != last;
    for (Address begin = update.address; slice != last; ++slice) {
      const Address end = std::next(slice) == last ? update.end() : std::next(slice)->first;
      Weight found = describe(slice->second, update.type);
      if (is_only_saved(found)) continue;
      if (update.from_host && !looks_like_weight(found, true)) continue;
      Weight& weight = weights_.try_emplace(slice->second, std::move(found)).first->second;
      auto bytes = static_cast<int64_t>(end - std::exchange(begin, end));
      if (!update.sized) {
        bytes = std::min(bytes, weight.allocation->tensor_bytes());
        list_.rounded |= weight.allocation->used_bytes != weight.allocation->tensor_bytes();
      }
      if (weight.type == DataType::kUnknown) {
        weight.type = usual_type_;
        list_.rounded = true;
      }
      weight.bytes += bytes;
      weight.elements = weight.trainable = weight.bytes * 8 / bits_of(weight.type);
      weight.episode = update.episode;
      list_.from_host |= update.from_host;
      list_.padded |= flat && (update.by_gather || weight.shards > 1);
    }
  }

  const Use* main_use(const Weight& weight) const {
    const auto found = std::ranges::find_if(
        weight.uses, [&](UseId id) { return evidence_.uses[id].role != WeightRole::kOther; });
    return found == weight.uses.end() ? nullptr : &evidence_.uses[*found];
  }

  int64_t stored_bytes(const Weight& weight) const {
    const Slice& slice = evidence_.slices[weight.slice];
    if (slice.bytes > 0) return slice.bytes;
    Address end = weight.allocation->address + static_cast<Address>(weight.allocation->tensor_bytes());
    const auto next = evidence_.live_slices.upper_bound(slice.address);
    if (next != evidence_.live_slices.end()) end = std::min(end, next->first);
    return end > slice.address ? static_cast<int64_t>(end - slice.address) : 0;
  }

  int64_t element_bytes(const Weight& weight) const {
    return bytes_of(weight.type == DataType::kUnknown ? usual_type_ : weight.type, 1);
  }

  // Sharding by rows leaves the last ranks nothing but padding of a weight with few rows.
  bool is_only_padding(const Weight& weight, const Use& use) const {
    const Group group = exchanges_.group_of(evidence_.slices[weight.slice].gathered_over);
    const int64_t rows = use.transposed ? use.rows : use.columns;
    return weight.uses.size() == 1 && rows > 0 && group.rank * ((rows + group.size - 1) / group.size) >= rows;
  }

  bool looks_like_weight(const Weight& weight, bool among_frozen) const {
    const Slice& slice = evidence_.slices[weight.slice];
    if (slice.is_data || slice.written_in_forward) return false;
    if (const Use* use = main_use(weight)) {
      if (use->role != WeightRole::kEmbedding) return !is_only_padding(weight, *use);
      // Rows are gathered from data sets too, but no layer gives out their width.
      const int64_t width = use->row_bytes / element_bytes(weight);
      return (evidence_.saw_attention ? sides_ : outputs_).contains(width) || weight.shards > 1;
    }
    if (weight.shards > 1) return among_frozen && !is_only_saved(weight);
    if (weight.uses.empty() || (slice.type != DataType::kUnknown && !is_floating(slice.type))) return false;
    const int64_t length = stored_bytes(weight) / element_bytes(weight);
    if (slice.scales_or_shifts && sides_.contains(length)) return true;
    const bool meets_activations = slice.scales_or_shifts || evidence_.uses[weight.uses[0]].after != kNone;
    return among_frozen && meets_activations && length > 1 &&
           std::ranges::any_of(sides_, [&](int64_t side) { return side % length == 0; });
  }

  void size_frozen(Weight& weight) {
    weight.bytes = stored_bytes(weight);
    weight.elements = weight.bytes / element_bytes(weight);
    const Use* use = main_use(weight);
    if (use != nullptr && use->rows > 0 && weight.uses.size() == 1) {
      const int64_t matrix = use->rows * use->columns / weight.shards;
      // A batch of matmuls may share one matrix.
      const int64_t used =
          matrix * std::clamp<int64_t>(weight.elements / std::max<int64_t>(matrix, 1), 1, use->batch);
      if (weight.bytes < used * 3 / 2 && (weight.type == DataType::kUnknown || weight.elements < used)) {
        weight.type = weight.bytes < used * 3 / 4 ? DataType::kFp4 : DataType::kI8;
        list_.packed = true;
      }
      weight.elements = used;
    } else if (use != nullptr && use->role == WeightRole::kMatrix && weight.type == DataType::kUnknown &&
               use->rows == 0) {
      weight.type = use->four_bit ? DataType::kFp4 : usual_type_;
      weight.elements = weight.bytes * 8 / bits_of(weight.type);
      list_.packed |= use->four_bit;
      list_.unshaped |= !use->four_bit;
    } else if (use != nullptr && use->row_bytes > 0 && weight.shards == 1) {
      weight.elements = weight.bytes / use->row_bytes * use->row_bytes / element_bytes(weight);
    }
    if (weight.type == DataType::kUnknown) weight.type = usual_type_;
    weight.bytes = bytes_of(weight.type, weight.elements);
  }

  // A flat shard may hold frozen weights between the trainable ones.
  void add_frozen_rest(Weight& weight) const {
    const int64_t bytes = evidence_.slices[weight.slice].bytes;
    if (weight.shards == 1 || weight.uses.size() < 2 || bytes - weight.bytes < bytes / 100) return;
    weight.bytes = bytes;
    weight.elements = bytes / element_bytes(weight);
  }

  void add_frozen() {
    std::vector<Weight> candidates;
    int64_t batch_norm_surplus = 0;
    for (const auto& [address, id] : evidence_.live_slices) {
      if (const auto trainable = weights_.find(id); trainable != weights_.end()) {
        add_frozen_rest(trainable->second);
        if (evidence_.slices[id].batch_norm) batch_norm_surplus -= trainable->second.elements;
      } else if (const Update* update = range_holding(evidence_.updates, address);
                 update == nullptr || !update->sized) {
        candidates.push_back(describe(id, DataType::kUnknown));
      }
    }
    const bool among_frozen = std::ranges::any_of(candidates, [&](const Weight& weight) {
      return main_use(weight) != nullptr && looks_like_weight(weight, false);
    });
    std::erase_if(candidates, [&](const Weight& weight) { return !looks_like_weight(weight, among_frozen); });
    for (Weight& weight : candidates) {
      size_frozen(weight);
      if (evidence_.slices[weight.slice].batch_norm) batch_norm_surplus += weight.elements;
    }
    // Half of what a batch norm reads is its running statistics.
    int64_t batch_norm_weights = among_frozen ? batch_norm_surplus / 2 : 0;
    for (Weight& weight : candidates) {
      if (evidence_.slices[weight.slice].batch_norm && (batch_norm_weights -= weight.elements) < 0) continue;
      weights_.emplace(weight.slice, std::move(weight));
    }
  }

  const Evidence& evidence_;
  const Exchanges& exchanges_;
  LiveAllocations& live_;
  DataType usual_type_ = DataType::kF32;
  std::set<int64_t> sides_, outputs_;  // Of the matrices.
  bool any_sized_ = false, any_optimizer_kernel_ = false, any_shard_used_ = false;
  std::map<SliceId, Weight> weights_;
  WeightList list_;
};

}  // namespace

WeightList list_weights(const Evidence& evidence, const Exchanges& exchanges, LiveAllocations& live) {
  return Lister(evidence, exchanges, live).list();
}

int64_t elements_of_use(const Weight& weight, size_t index, const Evidence& evidence) {
  const int64_t all = weight.elements * weight.shards;
  const auto start = [&](size_t i) {
    return i == 0 ? 0 : i < weight.uses.size() ? std::min(evidence.uses[weight.uses[i]].offset, all) : all;
  };
  return start(index + 1) - start(index);
}

}  // namespace fastmon
