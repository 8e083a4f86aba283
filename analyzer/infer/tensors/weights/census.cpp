#include "analyzer/infer/tensors/weights/census.h"

#include <algorithm>
#include <map>
#include <set>

#include "analyzer/infer/tensors/weights/structure.h"
#include "analyzer/infer/tensors/weights/weight_split.h"

namespace fastmon {
namespace {

constexpr int64_t kLargeWeightBytes = 128 << 10;

// One use of a weight. A weight with none that was seen has one entry all the same.
struct Entry {
  const Weight* weight = nullptr;
  const Use* use = nullptr;
  UseId order = 0;
  WeightShape shape;
  int64_t parameters = 0, trainable = 0, bytes = 0;  // With the shards and parts on other ranks.
  int64_t local = 0;
};

using Entries = std::vector<Entry>;

int64_t total(const Entries& entries, int64_t Entry::*field) {
  int64_t sum = 0;
  for (const Entry& entry : entries) sum += entry.*field;
  return sum;
}

WeightShape shape_of(const Weight& weight, const Use& use, int64_t elements) {
  WeightShape shape{use.role, weight.type, weight.trainable > 0, 1, elements};
  if (use.rows > 0) {
    shape.rows = use.rows * std::clamp<int64_t>(elements / (use.rows * use.columns), 1, use.batch);
    shape.columns = use.columns;
  } else if (use.row_bytes > 0) {
    shape.columns =
        std::max<int64_t>(use.row_bytes / bytes_of(is_floating(use.type) ? use.type : weight.type, 1), 1);
    shape.rows = use.table_bytes > 0 ? use.table_bytes / use.row_bytes : elements / shape.columns;
  }
  return shape;
}

Entries list_entries(const WeightList& list, const WeightSplit& split, const Evidence& evidence) {
  Entries entries;
  entries.reserve(list.weights.size());
  for (const Weight& weight : list.weights) {
    const size_t count = std::max<size_t>(weight.uses.size(), 1);
    const auto share = [&](int64_t local, int64_t elements) {
      return static_cast<int64_t>(static_cast<__int128>(local) * elements / weight.elements);
    };
    int64_t trainable_left = weight.trainable * weight.shards;
    for (size_t i = 0; i < count; ++i) {
      Entry entry{&weight};
      const int64_t elements = elements_of_use(weight, i, evidence);
      int32_t parts = 1;
      if (weight.uses.empty()) {
        entry.order = entries.empty() ? 0 : entries.back().order;
        entry.shape = shape_of(weight, {}, elements);
      } else {
        entry.order = weight.uses[i];
        entry.use = &evidence.uses[entry.order];
        entry.shape = shape_of(weight, *entry.use, elements);
        entry.shape.parts = parts = split.parts[entry.order];
      }
      const int64_t trainable = i + 1 == count ? trainable_left : share(weight.trainable, elements);
      trainable_left -= trainable;
      entry.parameters = elements * parts;
      entry.trainable = trainable * parts;
      entry.bytes = bytes_of(weight.type, entry.parameters);
      entry.local = i == 0 ? weight.elements : 0;
      entries.push_back(entry);
    }
  }
  std::ranges::stable_sort(entries, {}, &Entry::order);
  return entries;
}

// Weights are one model's when activations pass from one to the other and one optimizer phase updates both.
std::vector<Entries> separate_models(const Entries& entries, const Evidence& evidence) {
  std::vector<size_t> flows(entries.size());
  size_t flow = kNone;
  for (size_t i = entries.size(); i-- > 0;) {
    const Use* use = entries[i].use;
    if (use != nullptr && use->model != kNone) flow = evidence.models.find(use->model);
    flows[i] = flow;
  }
  std::map<size_t, int32_t> episodes;
  for (size_t i = entries.size(); i-- > 0;) {
    if (entries[i].trainable > 0) episodes[flows[i]] = entries[i].weight->episode;
  }
  std::map<std::pair<size_t, int32_t>, size_t> keys;
  std::vector<size_t> owners;
  std::vector<int64_t> sizes;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].trainable > 0) episodes[flows[i]] = entries[i].weight->episode;
    const size_t owner = keys.try_emplace({flows[i], episodes[flows[i]]}, keys.size()).first->second;
    owners.push_back(owner);
    sizes.resize(keys.size());
    sizes[owner] += entries[i].parameters;
  }
  // A sliver is a weight whose place in the flow was lost, not a model.
  const auto largest = static_cast<size_t>(std::ranges::max_element(sizes) - sizes.begin());
  std::vector<Entries> models(sizes.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    models[sizes[owners[i]] < sizes[largest] / 1000 ? largest : owners[i]].push_back(entries[i]);
  }
  std::erase_if(models, [](const Entries& model) { return model.empty(); });
  return models;
}

StageModel describe(Entries& entries, bool last_stage) {
  const auto head = std::find_if(entries.rbegin(), entries.rend(),
                                 [](const Entry& e) { return e.shape.role != WeightRole::kOther; });
  if (last_stage && head != entries.rend() && head->shape.role == WeightRole::kMatrix) {
    const bool after_tied_head = std::ranges::count(entries, WeightRole::kEmbeddingAndHead,
                                                    [](const Entry& e) { return e.shape.role; }) > 0;
    if (!after_tied_head) head->shape.role = WeightRole::kHead;
  }
  std::vector<WeightShape> shapes;
  for (const Entry& entry : entries) shapes.push_back(entry.shape);
  return {total(entries, &Entry::parameters), total(entries, &Entry::trainable),
          total(entries, &Entry::bytes), group_weights(shapes), total(entries, &Entry::local)};
}

// Of the tables as wide as the model, the one for tokens is looked up most: positions are shared by a batch.
void count_tokens(const Entries& entries, bool attends, Census& census) {
  const Use* table = nullptr;
  const Use* first_layer = nullptr;
  for (const Entry& entry : entries) {
    const Use* use = entry.use;
    if (use == nullptr) continue;
    if (first_layer == nullptr && use->multiplied_in_step > 0 && use->role == WeightRole::kMatrix)
      first_layer = use;
    if (use->looked_up_in_step > 0 &&
        (table == nullptr || std::pair(use->row_bytes, use->looked_up_in_step) >
                                 std::pair(table->row_bytes, table->looked_up_in_step))) {
      table = use;
    }
  }
  Figure<int64_t>& tokens = census.model.tokens;
  if (first_layer != nullptr) census.first_layer = {first_layer->rows, first_layer->columns};
  if (table != nullptr) {
    tokens = {table->looked_up_in_step};
  } else if (first_layer != nullptr && attends) {
    tokens = {first_layer->multiplied_in_step, Certainty::kEstimate,
              "no embedding lookup was seen, so these are the positions that the first layer multiplied"};
  } else {
    tokens = {.reason = "the model neither looks up embeddings nor attends"};
  }
}

std::vector<uint64_t> find_block_serials(const Entries& entries, const StageModel& model) {
  std::vector<uint64_t> serials;
  int64_t largest = 0;
  size_t start = 0;
  for (const WeightGroup& group : model.structure) {
    int64_t elements = 0;
    for (const WeightShape& weight : group.weights) elements += weight.elements() * group.repeat;
    const size_t end = start + group.weights.size() * static_cast<size_t>(group.repeat);
    if (group.repeat > 1 && elements > largest) {
      largest = elements;
      serials.clear();
      for (size_t i = start; i < end; i += group.weights.size()) {
        if (entries[i].use != nullptr) serials.push_back(entries[i].use->first_serial);
      }
    }
    start = end;
  }
  return serials;
}

// Tensors that no step touched may be weights that no step needed, if they were made amid the weights or
// have the size of a large one.
bool has_idle_tensors(const WeightList& list, const LiveAllocations& live) {
  uint64_t first = UINT64_MAX, last = 0;
  int64_t bytes = 0, idle = 0;
  std::set<int64_t> large_sizes;
  for (const Weight& weight : list.weights) {
    first = std::min(first, weight.allocation->serial);
    last = std::max(last, weight.allocation->serial);
    bytes += weight.bytes;
    if (weight.bytes > kLargeWeightBytes) large_sizes.insert(weight.allocation->bytes);
  }
  for (const auto& [address, allocation] : live) {
    if (allocation.touched || allocation.born != Phase::kUnknown || allocation.bytes <= kSmallestAllocation)
      continue;
    if ((allocation.serial > first && allocation.serial < last) || large_sizes.contains(allocation.bytes))
      idle += allocation.bytes;
  }
  return idle > bytes / 10000;
}

void qualify(RankModel& model, const WeightList& list, const WeightSplit& split, bool trains, bool idle) {
  const bool frozen = model.local.value > model.local_trainable.value;
  const auto doubt = [](bool applies, std::initializer_list<Figure<int64_t>*> figures, Certainty certainty,
                        const char* reason) {
    for (Figure<int64_t>* figure : figures) {
      if (applies) figure->weaken(certainty, reason);
    }
  };
  const auto totals = {&model.local, &model.stage};
  const auto all = {&model.local, &model.stage, &model.local_trainable, &model.stage_trainable};
  using enum Certainty;
  doubt(frozen, totals, kEstimate, "weights that are not updated are told from buffers by their use");
  doubt(list.packed, totals, kEstimate, "quantised weights are counted in the shapes that they unpack to");
  doubt(list.unshaped, totals, kEstimate,
        "of some weights only the bytes show, and not how many fit in them");
  doubt(list.padded, all, kUpperBound, "the sharding's padding is included");
  doubt(list.rounded, all, kEstimate, "the sizes of some weights are rounded to the allocator's blocks");
  doubt(list.from_host, all, kEstimate,
        "the optimizer runs on the CPU, so only the weights it sends back show");
  doubt(idle, all, kLowerBound, "some tensors made with the weights were not used by any step");
  doubt(split.experts_by_routing, {&model.stage, &model.stage_trainable}, kEstimate,
        "experts are told from shared weights by the routing alone");
  if (trains && model.local_trainable.value == 0) {
    model.local_trainable = model.stage_trainable = {.reason = "no update of the weights was seen"};
  }
  model.method = model.local_trainable.value.value_or(0) == 0
                     ? "the lasting tensors that the forward pass computes with"
                 : frozen ? "the tensors that the forward pass reads and the optimizer updates, and the "
                            "frozen ones beside them"
                          : "the tensors that the forward pass reads and the optimizer updates";
}

}  // namespace

Census take_census(const Dataflow& dataflow, const Exchanges& exchanges, LiveAllocations& live) {
  const Evidence& evidence = dataflow.evidence();
  const WeightList list = list_weights(evidence, exchanges, live);
  Census census;
  if (list.weights.empty()) return census;

  RankModel& model = census.model;
  model.sees_layout = true;
  model.copies_onward = evidence.copies_onward && exchanges.all().empty();
  const WeightSplit split = split_weights(list, dataflow, exchanges, model);
  model.local.value = model.local_trainable.value = 0;
  for (const Weight& weight : list.weights) {
    weight.allocation->holds_weights = true;
    *model.local.value += weight.elements;
    *model.local_trainable.value += weight.trainable;
  }

  const Entries entries = list_entries(list, split, evidence);
  model.stage.value = total(entries, &Entry::parameters);
  model.stage_trainable.value = total(entries, &Entry::trainable);
  std::vector<Entries> models = separate_models(entries, evidence);
  const bool last_stage = std::ranges::none_of(model.links, &StageLink::sends);
  for (Entries& one : models) model.models.push_back(describe(one, last_stage));

  const auto main = static_cast<size_t>(
      std::ranges::max_element(model.models, {},
                               [](const StageModel& m) { return std::pair(m.trainable, m.parameters); }) -
      model.models.begin());
  count_tokens(models[main], evidence.saw_attention, census);
  census.block_serials = find_block_serials(models[main], model.models[main]);
  qualify(model, list, split, evidence.saw_backward, has_idle_tensors(list, live));
  return census;
}

}  // namespace fastmon
