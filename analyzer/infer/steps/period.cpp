#include "analyzer/infer/steps/period.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "analyzer/infer/hash.h"

namespace fastmon {
namespace {

// One scale at which the work repeats.
struct Level {
  size_t length = 0;
  size_t sample = 0;  // Where one typical repetition begins.
  size_t first = 0;   // Where the first of them begins.
  size_t repeats = 0;

  int64_t matmuls = 0;
  bool updates = false, trains = false, nested = false;
  bool self_contained =
      false;  // It talks to the host, or uses the same weights each time. Layers do neither.
};

bool near(size_t a, size_t b) { return 16 * (std::max(a, b) - std::min(a, b)) <= b; }

bool has(Marks marks, Role role) { return find_role(marks, role) < marks.size(); }

Marks sample_of(Marks marks, const Level& level) { return marks.subspan(level.sample, level.length); }

// How far back from `at` the marks equal those one period later.
size_t repeats_back_to(Marks marks, size_t at, size_t length) {
  while (at > 0 && marks[at - 1].token == marks[at - 1 + length].token) --at;
  return at;
}

// The level of a pair of marks that recurs at even distances.
std::optional<Level> level_of(std::span<const size_t> places) {
  std::vector<size_t> distances;
  for (size_t at = 1; at < places.size(); ++at) distances.push_back(places[at] - places[at - 1]);
  // The lower median, since pauses only lengthen.
  const auto middle = distances.begin() + static_cast<std::ptrdiff_t>((distances.size() - 1) / 2);
  std::ranges::nth_element(distances, middle);
  Level level{.length = *middle};
  for (size_t at = 1; at < places.size(); ++at) {
    const size_t distance = places[at] - places[at - 1];
    if (!near(distance, level.length)) continue;
    if (level.repeats++ == 0) level.first = places[at - 1];
    if (distance == level.length) level.sample = places[at - 1];
  }
  if (3 * level.repeats < 2 * distances.size()) return std::nullopt;
  return level;
}

// Two or three occurrences are no rhythm, unless all between them repeats too.
bool confirmed(Marks marks, const Level& level) {
  if (level.repeats >= 3) return true;
  size_t end = level.sample;
  while (end + level.length < marks.size() && marks[end].token == marks[end + level.length].token) ++end;
  return 10 * (end - repeats_back_to(marks, level.sample, level.length)) >= 8 * level.length;
}

bool same_weights(Marks marks, const Level& level) {
  size_t same = 0, known = 0;
  const size_t from = repeats_back_to(marks, level.sample, level.length);
  const size_t end = std::min(level.sample + level.length, marks.size() - level.length);
  for (size_t at = std::max(from, end - std::min(end, level.length)); at < end; ++at) {
    if (marks[at].role != Role::kMatmul || (marks[at].detail == 0 && !marks[at].graph)) continue;
    ++known;
    same += marks[at].detail == marks[at + level.length].detail;
  }
  return known > 0 && 2 * same > known;
}

void describe(Marks marks, Level& level, bool from_start) {
  const Marks sample = sample_of(marks, level);
  level.matmuls = count_matmuls(sample);
  level.updates = has(sample, Role::kUpdate);
  const auto gradients = std::ranges::count(sample, true, &Mark::gradient);
  level.trains = level.updates || (gradients > 0 && 5 * gradients >= level.matmuls);
  // A layer may copy a scalar to the device, and wait for that.
  constexpr uint64_t kSmallestBatchBytes = 64;
  bool fetches = false, waits = false;
  for (size_t at = level.sample; at < level.sample + level.length; ++at) {
    const Mark& mark = marks[at];
    fetches |= mark.role == Role::kFetch && mark.detail >= kSmallestBatchBytes;
    waits |= mark.role == Role::kReadBack ||
             (mark.role == Role::kWait && at > 0 && marks[at - 1].role != Role::kFetch);
  }
  // Layers that route tokens wait too, and a slice of a run may hold nothing but those.
  level.self_contained =
      fetches || (waits && (from_start || level.nested || level.trains)) || same_weights(marks, level);
}

// From the finest to the coarsest.
std::vector<Level> find_levels(Marks marks, bool from_start) {
  std::unordered_map<uint64_t, std::vector<size_t>> places;
  for (size_t at = 0; at + 1 < marks.size(); ++at) places[pair_at(marks, at)].push_back(at);
  std::map<size_t, Level> by_length;
  for (const auto& [pair, its_places] : places) {
    const std::optional<Level> level = its_places.size() > 1 ? level_of(its_places) : std::nullopt;
    if (!level) continue;
    Level& best = by_length[level->length];
    if (std::pair(level->repeats, best.first) > std::pair(best.repeats, level->first)) best = *level;
  }

  // Start-up repeats too, from layer to layer, but it multiplies nothing.
  const size_t first_matmul = find_role(marks, Role::kMatmul);
  const bool multiplies = first_matmul < marks.size();
  const size_t work = multiplies ? marks.size() - first_matmul : marks.size();
  constexpr size_t kMostLevels = 64;
  std::vector<Level> levels;
  for (auto& [length, level] : by_length) {
    if (5 * (level.repeats + 1) * length < (multiplies ? work : 2 * work) || !confirmed(marks, level))
      continue;
    level.nested = !levels.empty() && 2 * levels.front().length <= length;
    describe(marks, level, from_start);
    if (multiplies && level.matmuls == 0) continue;
    if (!has(sample_of(marks, level), Role::kPlain) && level.matmuls == 0) continue;
    if (!levels.empty() && near(length, levels.back().length) && level.matmuls == levels.back().matmuls) {
      if (level.repeats <= levels.back().repeats) continue;
      levels.pop_back();
    }

    levels.push_back(level);
    if (levels.size() == kMostLevels) break;
  }
  return levels;
}

struct Novelty {
  bool matmuls = false, kernels = false;
};

// What `work` holds that `known` lacks.
Novelty novelty_of(Marks work, Marks known) {
  std::unordered_set<uint32_t> tokens;
  for (const Mark& mark : known) tokens.insert(mark.token);
  Novelty novelty;
  for (const Mark& mark : work) {
    if (tokens.contains(mark.token)) continue;
    novelty.matmuls |= mark.role == Role::kMatmul;
    novelty.kernels |= mark.role == Role::kPlain || mark.role == Role::kUpdateLike;
  }
  return novelty;
}

// Whether `coarse` is the step and `fine` a part of it, rather than `coarse` some steps with a log or a
// pause.
bool is_part_of(Marks marks, const Level& fine, const Level& coarse) {
  if (!fine.self_contained) return true;
  const Novelty novelty = novelty_of(sample_of(marks, coarse), sample_of(marks, fine));
  if (coarse.trains && !fine.trains) return true;
  if (novelty.matmuls || (fine.matmuls > 0 && coarse.matmuls % fine.matmuls != 0))
    return !fine.nested && !fine.trains;
  // Micro-batches, and then an update.
  return fine.trains && novelty.kernels;
}

// Whether the coarsest repetition is only the layers of one pass, or of a part of one.
bool is_layer(Marks marks, const Level& level, bool from_start) {
  if (level.trains && level.self_contained) return false;
  if (!level.self_contained && !level.nested) return true;
  const Marks sample = sample_of(marks, level);
  const Novelty before = novelty_of(marks.first(level.sample), sample);
  const Novelty after = novelty_of(marks.subspan(level.sample), sample);
  // An embedding before them and a head after them.
  return before.kernels && (after.matmuls || (after.kernels && !from_start && !has(sample, Role::kFetch)));
}

std::optional<Level> choose_level(Marks marks, bool from_start) {
  const std::vector<Level> levels = find_levels(marks, from_start);
  if (levels.empty()) return std::nullopt;
  // An optimizer with matmuls of its own repeats from tensor to tensor, within the step.
  const bool any_gradient = std::ranges::any_of(marks, &Mark::gradient);
  for (const Level& level : levels) {
    if (level.updates && (!any_gradient || std::ranges::any_of(sample_of(marks, level), &Mark::gradient)))
      return level;
  }
  const Level* chosen = &levels.front();
  for (const Level& coarse : std::span(levels).subspan(1)) {
    if (is_part_of(marks, *chosen, coarse)) chosen = &coarse;
  }
  if (chosen == &levels.back() && is_layer(marks, *chosen, from_start)) return std::nullopt;
  return *chosen;
}

// Where a step begins in the level's sample, which is read as a ring.
size_t find_step_start(Marks marks, const Level& level, bool from_start) {
  const Marks ring = sample_of(marks, level);
  const size_t length = ring.size();
  const auto role = [&](size_t at) { return ring[at % length].role; };
  const auto ends_step = [&](size_t at) { return role(at) == Role::kWait || role(at) == Role::kReadBack; };

  // Where the repetition began, unless the first step differs from the rest or the trace began inside one.
  const size_t first = repeats_back_to(marks, level.first, level.length);
  size_t origin = length - (level.first - first) % length;
  for (size_t at = 0; at < length && marks[level.first].token != ring[0].token; ++at) {
    if (pair_at(marks, level.sample + at) == pair_at(marks, level.first)) origin += at;
  }
  const bool origin_trusted =
      from_start && (level.matmuls == 0 || count_matmuls(marks.first(first)) % level.matmuls == 0);

  if (level.updates) {
    // The update ends where the longest stretch without one begins.
    size_t longest = 0;
    for (size_t at = find_role(ring, Role::kUpdate); at < length;
         at = find_role(ring, Role::kUpdate, at + 1)) {
      size_t next = at + 1;
      while (role(next) != Role::kUpdate) ++next;
      if (next - at > longest) longest = next - at, origin = at + 1;
    }
    for (size_t at = origin; at < origin + length && role(at) != Role::kMatmul; ++at) {
      if (role(at) == Role::kFetch) return at % length;
    }
    while (role(origin) == Role::kCommunication || ends_step(origin)) ++origin;
  } else if (!origin_trusted) {
    // The fetch that follows the longest stretch without one; failing that, the end of the last wait.
    size_t longest = 0, since = 0;
    const bool fetches = has(ring, Role::kFetch);
    for (size_t at = 0; at < 2 * length; ++at, ++since) {
      if (fetches ? role(at) != Role::kFetch : !ends_step(at)) continue;
      if (at >= length && since > longest) longest = since, origin = at;
      since = 0;
    }
  }
  for (size_t skipped = 0; skipped < length && ends_step(origin); ++skipped) ++origin;
  return origin % length;
}

}  // namespace

uint64_t pair_at(Marks marks, size_t at) { return hash_of(marks[at].token, marks[at + 1].token); }

std::optional<Period> find_period(Marks marks, bool from_start) {
  const std::optional<Level> level = choose_level(marks, from_start);
  if (!level) return std::nullopt;
  const size_t length = level->length, start = find_step_start(marks, *level, from_start);
  const auto pair = [&](size_t at) { return pair_at(marks, level->sample + at % length); };
  std::unordered_map<uint64_t, int> counts;
  for (size_t at = 0; at < length; ++at) ++counts[pair(at)];

  Period period{length, level->matmuls, marks[level->sample + start].token};
  period.updates = level->updates;
  period.trains = level->trains;
  const auto from_end = [&](size_t offset) { return (start + 2 * length - offset) % length; };
  // What follows a model's last matmul can vary, as between generating a token and taking a new prompt.
  size_t offset = 2;
  while (!period.trains && period.matmuls > 0 && offset < length &&
         marks[level->sample + from_end(offset - 1)].matmuls == 0)
    ++offset;
  // The last pair that lies wholly in the step; failing that, the one that joins two steps.
  while (offset <= length && counts[pair(from_end(offset))] > 1) ++offset;
  if (offset > length) offset = 1;
  period.closing_pair = pair(from_end(offset));
  for (; offset > 0; --offset) period.closing.push_back(marks[level->sample + from_end(offset)].token);
  return period;
}

}  // namespace fastmon
