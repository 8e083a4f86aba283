#include "analyzer/infer/steps/interval.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <tuple>
#include <unordered_set>

#include "analyzer/infer/hash.h"

namespace fastmon {
namespace {

using Start = Opening::Start;

// The lead is the work between a step's start and its first matmul: the fetch, masks, embeddings.
constexpr size_t kLongestLead = 2048;

bool names_update(const Mark& mark) { return mark.role == Role::kUpdate || mark.role == Role::kUpdateLike; }
bool is_exchange(const Mark& mark) { return mark.role == Role::kFetch || mark.role == Role::kWait; }

size_t first_matmul(Marks marks, size_t from = 0) { return find_role(marks, Role::kMatmul, from); }

// One past the last mark with the role before `end`, else `floor`.
size_t after_last(Marks marks, Role role, size_t floor, size_t end) {
  while (end > floor && marks[end - 1].role != role) --end;
  return end;
}

// Where the last run of copies to the device before `end` begins.
std::optional<size_t> last_fetch(Marks marks, size_t floor, size_t end) {
  size_t at = after_last(marks, Role::kFetch, floor, end);
  if (at == floor) return std::nullopt;
  while (at > floor && is_exchange(marks[at - 1])) --at;
  return find_role(marks, Role::kFetch, at);
}

// How many marks at the end of `a` repeat the end of `b`, and how many of `b` they stand for. A few may be
// missing on either side.
std::pair<size_t, size_t> common_end(Marks a, Marks b, bool stop_at_fetch) {
  constexpr size_t kMostSkipped = 4;
  const auto same = [&](size_t i, size_t j) {
    return i < a.size() && j < b.size() && a[a.size() - 1 - i].token == b[b.size() - 1 - j].token;
  };
  size_t i = 0, j = 0;
  for (bool moved = true; moved && i < kLongestLead;) {
    while (i < kLongestLead && same(i, j)) ++i, ++j;
    if (stop_at_fetch && i > 0 && a[a.size() - i].role == Role::kFetch) break;
    moved = false;
    for (size_t skipped = 1; skipped <= kMostSkipped && !moved; ++skipped) {
      for (size_t in_a = 0; in_a <= skipped && !moved; ++in_a) {
        const size_t in_b = skipped - in_a;
        const bool resumes = same(i + in_a, j + in_b) && (same(i + in_a + 1, j + in_b + 1) ||
                                                          (!stop_at_fetch && j + in_b + 1 == b.size()));
        if (resumes) i += in_a, j += in_b, moved = true;
      }
    }
  }
  return {i, j};
}

// A first step may compile and tune kernels on its way, at any length. Gives common_end from before that
// work, where the likeness resumes with marks too varied to match by chance.
std::pair<size_t, size_t> common_end_past_tuning(Marks a, Marks b) {
  constexpr size_t kWindow = 7, kLeastKinds = 5, kMostTuned = 32;
  auto [i, j] = common_end(a, b, true);
  for (size_t tuned = 0; tuned <= kMostTuned && i + tuned + kWindow <= a.size(); ++tuned) {
    const Marks ours = a.first(a.size() - i - tuned), theirs = b.first(b.size() - j);
    std::unordered_set<uint32_t> kinds;
    for (const Mark& mark : ours.last(kWindow)) kinds.insert(mark.token);
    if (kinds.size() < kLeastKinds) continue;
    const auto found = std::ranges::find_end(theirs, ours.last(kWindow), {}, &Mark::token, &Mark::token);
    const auto end = static_cast<size_t>(found.end() - theirs.begin());
    if (found.empty() || find_role(theirs, Role::kWait, end) == theirs.size()) continue;
    const auto [more, explained] = common_end(ours, theirs.first(end), true);
    return {i + tuned + more, b.size() - end + explained};
  }
  return {i, j};
}

bool same_in_any_order(Marks a, Marks b) {
  std::unordered_multiset<uint32_t> tokens;
  for (const Mark& mark : a) tokens.insert(mark.token);
  for (const Mark& mark : b) {
    if (const auto found = tokens.find(mark.token); found != tokens.end()) tokens.erase(found);
  }
  return 4 * tokens.size() <= a.size();
}

// Where the lead to the matmul at `matmul` begins, no earlier than `floor`.
size_t find_lead(Marks marks, size_t floor, size_t matmul, Marks known_lead, bool exact) {
  floor = after_last(marks, Role::kMatmul, floor, matmul);
  const Marks before = marks.subspan(floor, matmul - floor);
  const auto [length, explained] =
      exact ? common_end(before, known_lead, false) : common_end_past_tuning(before, known_lead);
  size_t lead = matmul - length;

  // A first step fills caches on its way, which can end the likeness before it reaches the fetch.
  const Marks unexplained = known_lead.first(known_lead.size() - explained);
  const bool fetch_matched = find_role(marks.first(matmul), Role::kFetch, lead) < matmul;
  const bool fetch_expected =
      known_lead.empty() ? !exact : find_role(unexplained, Role::kFetch) < unexplained.size();
  if (fetch_expected && (exact || !fetch_matched)) {
    // The first lead's copies may be of weights, and this one an optimizer's, with other work after it.
    const auto leads_on = [&](size_t fetch) {
      return exact || known_lead.empty() ||
             same_in_any_order(marks.subspan(fetch, lead - fetch), unexplained);
    };
    if (const auto fetch = last_fetch(marks, floor, lead);
        fetch && lead - *fetch <= kLongestLead && leads_on(*fetch)) {
      lead = *fetch;
      // The copies of a model's weights can come right before those of its first batch.
      if (const auto known = last_fetch(unexplained, 0, unexplained.size()); exact && known) {
        size_t end = lead, known_end = *known;
        while (end < matmul && is_exchange(marks[end])) ++end;
        while (known_end < unexplained.size() && is_exchange(unexplained[known_end])) ++known_end;
        lead = end - std::min(end - lead, known_end - *known);
      }
    }
  }
  // A lead whose order varies, as with work on several streams, is known by its length.
  if (2 * explained < known_lead.size() && known_lead.size() <= matmul - floor &&
      same_in_any_order(marks.first(matmul).last(known_lead.size()), known_lead))
    lead = matmul - known_lead.size();
  // A wait, or the reading of a result, ends the step before.
  while (lead < matmul && (marks[lead].role == Role::kWait || marks[lead].role == Role::kReadBack)) ++lead;
  return lead;
}

std::unordered_set<uint64_t> kinds_of_matmuls(Marks marks) {
  std::unordered_set<uint64_t> kinds;
  for (size_t at = first_matmul(marks); at < marks.size(); at = first_matmul(marks, at + 1)) {
    // Without its shape, a matmul is known by its neighbours.
    const Mark& mark = marks[at];
    if (mark.shaped || mark.graph) {
      kinds.insert(mark.token);
    } else if (at > 0 && at + 1 < marks.size()) {
      kinds.insert(hash_of(marks[at - 1].token, mark.token, marks[at + 1].token));
    }
  }
  return kinds;
}

// The share of the kinds of matmuls in `work` that `known` has too.
double familiarity(Marks work, Marks known) {
  const auto ours = kinds_of_matmuls(work);
  if (ours.empty()) return 0;
  const auto theirs = kinds_of_matmuls(known);
  const auto shared = std::ranges::count_if(ours, [&](uint64_t kind) { return theirs.contains(kind); });
  return static_cast<double>(shared) / static_cast<double>(ours.size());
}

// Whether the matmuls of `work` are a model's, as `forward`'s are, rather than an optimizer's. Those can
// have the sizes of some of the model's layers.
bool like_forward(Marks work, Marks forward) {
  const size_t first = first_matmul(work);
  return first < work.size() && familiarity(work, forward) > (work[first].shaped ? 0.7 : 0.5);
}

// Of the matmuls like the opening's first, the one with its lead and about as many matmuls after it.
size_t find_like_first(Marks marks, size_t from, Marks opening, size_t its_first, int64_t its_matmuls) {
  const Marks lead = opening.first(its_first);
  size_t best = first_matmul(marks, from);
  std::tuple<bool, size_t, int64_t> best_score{false, 0, INT64_MIN};
  int64_t remaining = count_matmuls(marks.subspan(from));
  for (size_t at = best, floor = from; at < marks.size(); floor = at + 1, at = first_matmul(marks, floor)) {
    const int64_t difference = std::abs(remaining - its_matmuls);
    // A graph has no likeness to the eager pass that it replaces.
    if (marks[at].token == opening[its_first].token || (marks[at].graph && difference == 0)) {
      const size_t likeness = common_end(marks.subspan(floor, at - floor), lead, false).second;
      const std::tuple score{2 * difference <= its_matmuls, difference == 0 ? SIZE_MAX : likeness,
                             -difference};
      if (score > best_score) best = at, best_score = score;
    }
    remaining -= marks[at].matmuls;
  }
  return best;
}

// The first matmul of the forward pass in `marks`, and in the opening.
std::pair<size_t, size_t> align_matmuls(Marks marks, size_t from, const Opening& opening) {
  const Marks known = opening.marks;
  if (opening.start != Start::kExact) {
    size_t ours = marks.size(), theirs = known.size();
    while (true) {
      const size_t i = after_last(marks, Role::kMatmul, from, ours);
      const size_t j = after_last(known, Role::kMatmul, 0, theirs);
      if (i == from || j == 0 || marks[i - 1].token != known[j - 1].token) break;
      ours = i - 1, theirs = j - 1;
    }
    // Either may hold more before the part that they share. If both do, the passes themselves differ.
    const Marks our_rest = marks.subspan(from, ours - from), their_rest = known.first(theirs);
    const bool differ =
        like_forward(our_rest, known) && count_matmuls(their_rest) > 0 &&
        marks[first_matmul(marks, from)].token != marks[std::min(ours, marks.size() - 1)].token;
    if (ours < marks.size() && !differ) return {ours, theirs};
  }
  return {find_like_first(marks, from, known, opening.first_matmul, opening.matmuls), opening.first_matmul};
}

// An optimizer with matmuls does for its last tensor what it did for the one before, past its last sign.
size_t end_of_last_round(Marks marks, size_t evidence_end) {
  const size_t last_matmul = after_last(marks, Role::kMatmul, 0, evidence_end);
  size_t round = last_matmul;
  while (round > 0 && !names_update(marks[round - 1])) --round;
  if (round == 0) return evidence_end;
  size_t theirs = round, ours = evidence_end;
  for (; ours < marks.size() && !names_update(marks[theirs]); ++theirs, ++ours) {
    const bool matmuls = marks[theirs].role == Role::kMatmul && marks[ours].role == Role::kMatmul;
    if (!matmuls && marks[theirs].token != marks[ours].token) break;
  }
  return theirs >= last_matmul ? ours : evidence_end;
}

void find_evidence(Marks marks, const Opening& opening, IntervalParts& interval) {
  bool before_matmuls = true;
  for (size_t at = 0; at < marks.size(); ++at) {
    const Mark& mark = marks[at];
    before_matmuls &= mark.role != Role::kMatmul;
    if (names_update(mark) && !std::ranges::binary_search(opening.own_updates, mark.token)) {
      interval.evidence = UpdateSign::kNamed;
    } else if (mark.role == Role::kWritesWeight && before_matmuls) {
      interval.evidence = std::max(interval.evidence, UpdateSign::kWeightsWritten);
    } else {
      continue;
    }
    interval.evidence_end = at + 1;
  }
  interval.evidence_end = end_of_last_round(marks, interval.evidence_end);
}

// The earliest matmul in `work` that begins as `forward` does, else its first.
size_t find_pass(Marks work, Marks forward) {
  const size_t its_first = first_matmul(forward);
  size_t best = first_matmul(work), best_likeness = 0;
  for (size_t at = best, floor = 0; at < work.size() && its_first < forward.size();
       floor = at + 1, at = first_matmul(work, floor)) {
    if (work[at].token != forward[its_first].token) continue;
    const size_t likeness =
        1 + common_end(work.subspan(floor, at - floor), forward.first(its_first), false).second;
    if (likeness > 2 * best_likeness) best = at, best_likeness = likeness;
  }
  return best;
}

// With little to compare with, the fetch that most matmuls follow is the best sign.
size_t guess_first_matmul(Marks marks, size_t from) {
  int64_t remaining = count_matmuls(marks.subspan(from));
  const int64_t all = remaining;
  for (size_t at = from; at < marks.size() && 2 * remaining > all; ++at) {
    if (marks[at].role == Role::kFetch) return first_matmul(marks, at);
    remaining -= marks[at].matmuls;
  }
  return first_matmul(marks, from);
}

// The first matmul of a forward pass, and its counterpart in the opening.
struct FirstMatmul {
  size_t ours = 0, theirs = 0;
  bool cut_short = false;
};

// The pass has more matmuls than an opening that the trace's edge may have cut.
FirstMatmul complete_opening(Marks marks, size_t from, const Opening& opening, FirstMatmul aligned) {
  const Marks known = opening.marks;
  const Marks before = marks.subspan(from, aligned.ours - from), after = marks.subspan(aligned.ours);
  const size_t guess = guess_first_matmul(marks, from);
  const bool fetched = find_role(marks, Role::kFetch, from) < guess;
  const bool whole_pass = 2 * count_matmuls(before) >= count_matmuls(after);
  const bool optimizer_multiplies = count_matmuls(marks.first(from)) > 0;
  if (guess >= aligned.ours) return aligned;
  if (optimizer_multiplies && !fetched && !whole_pass && !like_forward(before, after)) return aligned;
  // An opening that has its own fetch is whole, and what comes before it here is an evaluation.
  const bool has_fetch =
      find_role(known, Role::kFetch) < aligned.theirs &&
      last_fetch(marks, after_last(marks, Role::kMatmul, from, aligned.ours), aligned.ours);
  if (has_fetch && (whole_pass || !fetched)) return aligned;

  // Records lost here and there shorten an opening without cutting its start off.
  const size_t lead = opening.first_matmul;
  const bool cut_short = lead == 0 || lead > guess - from ||
                         4 * opening.matmuls < 3 * count_matmuls(marks.subspan(guess)) ||
                         !same_in_any_order(marks.first(guess).last(lead), known.first(lead));
  return {guess, cut_short ? 0 : lead, cut_short};
}

FirstMatmul find_forward_matmul(Marks marks, size_t from, const Opening& opening) {
  const bool may_be_cut = opening.start == Start::kUnknown;
  if (opening.matmuls == 0)
    return {may_be_cut ? guess_first_matmul(marks, from) : first_matmul(marks, from), 0, may_be_cut};
  const auto [ours, theirs] = align_matmuls(marks, from, opening);
  const Marks before = marks.subspan(from, ours - from), after = marks.subspan(ours);
  if (opening.start == Start::kExact || count_matmuls(before) == 0) return {ours, theirs};
  if (may_be_cut) return complete_opening(marks, from, opening, {ours, theirs});
  // A little more of the same is the pass itself, as where more experts ran than in the first step.
  if (2 * count_matmuls(before) < count_matmuls(after) && like_forward(before, after))
    return {first_matmul(marks, from), opening.first_matmul};
  return {ours, theirs};
}

}  // namespace

Opening::Opening(Marks work, Start how_it_starts) : start(how_it_starts) {
  if (start == Start::kUnknown) {
    // The trace may have begun in an update.
    work = work.subspan(after_last(work, Role::kUpdate, 0, work.size()));
    const size_t end = end_of_last_round(work, after_last(work, Role::kUpdateLike, 0, work.size()));
    const Marks after = work.subspan(end);
    const size_t fetch = find_role(after, Role::kFetch);
    if (end > 0 && count_matmuls(after.subspan(fetch)) > 0) {
      work = after.subspan(after_last(after, Role::kMatmul, 0, fetch));
    } else if (count_matmuls(after) > 0 && familiarity(after, work.first(end)) <= 0.5) {
      work = after;
    }
  }
  const size_t first = fastmon::first_matmul(work);
  const size_t skipped = first - std::min(first, kLongestLead);
  marks.assign(work.begin() + static_cast<std::ptrdiff_t>(skipped), work.end());
  first_matmul = first - skipped;
  matmuls = count_matmuls(marks);
  for (const Mark& mark : Marks(marks).subspan(start == Start::kExact ? 0 : first_matmul)) {
    if (names_update(mark)) own_updates.push_back(mark.token);
  }
  std::ranges::sort(own_updates);
}

IntervalParts split_interval(Marks marks, const Opening& opening, bool backward_follows) {
  IntervalParts interval;
  find_evidence(marks, opening, interval);
  const size_t from = interval.evidence_end;
  const bool exact = opening.start == Start::kExact;
  const Marks known = opening.marks;
  const int64_t matmuls = count_matmuls(marks.subspan(from));
  interval.pause = interval.forward = marks.size();

  const auto [matmul, known_matmul, cut_short] = backward_follows && matmuls > 0
                                                     ? find_forward_matmul(marks, from, opening)
                                                     : FirstMatmul{marks.size(), opening.first_matmul};
  interval.cut_short = cut_short;
  const size_t lead_floor = after_last(known, Role::kMatmul, 0, known_matmul);
  const Marks known_lead = known.subspan(lead_floor, known_matmul - lead_floor);
  if (backward_follows && (matmuls > 0 || opening.matmuls == 0))
    interval.forward = find_lead(marks, from, matmul, known_lead, exact);
  // A trial pass, as for a pipeline's shapes, gathers sharded weights that the first step then finds in
  // place.
  if (opening.start == Start::kEarly && matmul < marks.size() && known_matmul > opening.first_matmul &&
      known[opening.first_matmul].token == marks[matmul].token) {
    interval.forward =
        std::min(interval.forward, find_lead(marks, from, matmul, known.first(opening.first_matmul), false));
  }
  interval.forward = std::min(interval.forward, find_role(marks, Role::kCapture, from));

  const Marks between = marks.subspan(from, interval.forward - from);
  const Marks forward = matmul < marks.size() ? marks.subspan(interval.forward) : known;
  const size_t first = from + find_pass(between, forward);
  interval.pause = interval.forward;
  if (like_forward(between.subspan(first - from), forward)) {
    interval.pause =
        std::min(find_lead(marks, from, first, known_lead, exact),
                 last_fetch(marks, after_last(marks, Role::kMatmul, from, first), first).value_or(first));
  } else if (count_matmuls(between) > 2 && opening.start != Start::kUnknown) {
    interval.evidence = std::max(interval.evidence, UpdateSign::kOwnMatmuls);
  }
  return interval;
}

size_t find_first_forward(Marks marks, const Opening* later) {
  const size_t from = after_last(marks, Role::kUpdate, 0, after_last(marks, Role::kMatmul, 0, marks.size()));
  size_t matmul = first_matmul(marks, later != nullptr && !later->own_updates.empty() ? 0 : from);
  if (later == nullptr) {
    // An input and its labels, each with its wait.
    constexpr size_t kUsualFetch = 4;
    size_t fetched = after_last(marks, Role::kFetch, 0, matmul);
    if (fetched == 0 || matmul - fetched > kLongestLead / 16) return matmul;
    const size_t run = last_fetch(marks, 0, matmul).value_or(fetched);
    return find_role(marks, Role::kFetch, std::max(run, fetched - std::min(fetched, kUsualFetch - 1)));
  }
  const Marks known = later->marks;
  if (later->matmuls > 0 && matmul < marks.size()) {
    const size_t like = find_like_first(marks, matmul, known, later->first_matmul, later->matmuls);
    // Trials of a convolution's algorithms repeat its call, so only a pass that is whole can be left out.
    const Marks before = marks.subspan(matmul, like - matmul);
    const bool same_pass = like_forward(before, known) && 2 * count_matmuls(before) < later->matmuls;
    const bool repeats = count_matmuls(marks.subspan(like)) == later->matmuls;
    if (!same_pass ||
        (repeats && common_end(marks.first(like), known.first(later->first_matmul), false).second > 1))
      matmul = like;
  }
  const size_t floor = std::min(from, matmul);
  const Marks lead = known.first(later->first_matmul), ours = marks.subspan(floor, matmul - floor);
  const size_t start = find_lead(marks, floor, matmul, lead, true);
  const size_t tuned = common_end_past_tuning(lead, ours).second;
  return tuned > common_end(lead, ours, true).second ? std::min(start, matmul - tuned) : start;
}

}  // namespace fastmon
