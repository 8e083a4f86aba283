#include "analyzer/infer/steps/training_steps.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "analyzer/infer/hash.h"

namespace fastmon {
namespace {

using Start = Opening::Start;

// With no sign of an update in this many backward passes, they are not one step's micro-batches.
constexpr size_t kMostUndecided = 512;
// Less than this is a loss being summed, not an update.
constexpr int64_t kSmallestUpdate = 2;
// More than a loss or a metric.
constexpr uint64_t kLargeCopyBytes = 1024;

bool large_copy(const Mark& mark, Role role) { return mark.role == role && mark.detail >= kLargeCopyBytes; }

int64_t size_of(Marks marks) {
  return std::ranges::count_if(marks, [](const Mark& mark) {
    return mark.role == Role::kPlain || mark.role == Role::kWritesWeight || mark.role == Role::kMatmul ||
           large_copy(mark, Role::kFetch) || large_copy(mark, Role::kReadBack);
  });
}

uint64_t hash_tokens(Marks marks) {
  uint64_t hash = 0;
  for (const Mark& mark : marks) hash = hash_of(hash, mark.token);
  return hash;
}

uint64_t read_back_bytes(Marks marks) {
  uint64_t bytes = 0;
  for (const Mark& mark : marks) bytes += large_copy(mark, Role::kReadBack) ? mark.detail : 0;
  return bytes;
}

}  // namespace

TrainingSteps::TrainingSteps(Backlog& backlog, uint64_t first_backward, bool from_start, bool clipped)
    : backlog_(backlog),
      from_start_(from_start),
      first_backward_(first_backward),
      opening_(backlog.marks(0, first_backward), from_start && !clipped ? Start::kEarly : Start::kUnknown),
      interval_begin_(first_backward + 1) {}

bool TrainingSteps::wants_operands() const { return evidence_ != UpdateSign::kNamed && backlog_.steps() < 2; }

TrainingSteps::Cut TrainingSteps::read_interval(uint64_t begin, uint64_t end, bool backward_follows) {
  begin = std::max(begin, backlog_.first_mark());
  const Marks marks = backlog_.marks(begin, end);
  if (begin > backlog_.first_mark()) backward_shapes_ |= backlog_.mark(begin - 1).detail;
  const IntervalParts interval = split_interval(marks, opening_, backward_follows);
  return {.begin = begin,
          .evidence_end = begin + interval.evidence_end,
          .pause = begin + interval.pause,
          .forward = begin + interval.forward,
          .end = begin + marks.size(),
          .evidence = std::max(interval.evidence, shed_evidence_),
          .size = size_of(marks.first(interval.pause)),
          .cut_short = interval.cut_short};
}

void TrainingSteps::add_backward(uint64_t mark) {
  Cut cut = read_interval(interval_begin_, mark, true);
  cut.size += backlog_.marker().watch().take_dropped_gradients();
  interval_begin_ = mark + 1;
  shed_evidence_ = UpdateSign::kNone;

  if (std::exchange(paused_, false))
    return backlog_.hand_over(backlog_.start_of(cut.forward), {.kind = SegmentKind::kPause});
  if (cut.forward == cut.end) {
    // The pass goes on, as when another thread fetched a batch, or a second loss follows one optimizer.
    if (cut.evidence == UpdateSign::kNamed) keep_in_step(cut);
    return;
  }
  if (holds_update(cut)) return add_update(cut);
  if (evidence_ != UpdateSign::kNone || least_update_size_) {
    ++passes_;
    return;
  }
  undecided_.push_back(cut);
  // A few equal intervals that each do something, unseen by any watch on the weights, need no more waiting.
  constexpr size_t kEnoughBusyIntervals = 64;
  if (undecided_.size() >= kMostUndecided ||
      (undecided_.size() >= kEnoughBusyIntervals && cut.size >= kSmallestUpdate &&
       !backlog_.marker().watch().sees_writes()))
    decide_by_size();
}

void TrainingSteps::add_update(const Cut& cut) {
  const auto matmuls = [&](const Cut& one) { return count_matmuls(backlog_.marks(one.pause, one.end)); };
  bool passes_differ = matmuls(cut) != opening_.matmuls;
  for (const Cut& earlier : undecided_) {
    other_size_ = std::max(other_size_, earlier.size);
    passes_differ |= matmuls(earlier) > opening_.matmuls;
  }
  passes_ += std::ssize(std::exchange(undecided_, {}));

  const uint64_t shapes = std::exchange(backward_shapes_, 0);
  if (!begun_ && !held_update_ && passes_differ && shapes != 0) {
    held_update_ = cut;
    first_model_shapes_ = shapes;
  } else if (completes_step(shapes)) {
    end_step(cut, false);
  } else {
    keep_in_step(cut);
  }
}

// Whether an update ends its step, given the shapes of the backward passes that led to it.
bool TrainingSteps::completes_step(uint64_t shapes) {
  constexpr int kMostInnerUpdates = 8;
  const bool first_model =
      3 * std::popcount(shapes & first_model_shapes_) >= 2 * std::popcount(shapes | first_model_shapes_);
  if (held_update_) {
    if (first_model) {
      release_held_update();
    } else {
      keep_in_step(*std::exchange(held_update_, std::nullopt));
    }
    return true;
  }
  inner_updates_ = first_model_shapes_ != 0 && first_model ? inner_updates_ + 1 : 0;
  if (inner_updates_ > kMostInnerUpdates) first_model_shapes_ = 0;
  return inner_updates_ == 0 || first_model_shapes_ == 0;
}

void TrainingSteps::release_held_update() {
  if (!held_update_) return;
  first_model_shapes_ = 0;
  end_step(*std::exchange(held_update_, std::nullopt), false);
}

void TrainingSteps::keep_in_step(const Cut& cut) {
  backlog_.set_phase(backlog_.end_of(cut.begin - 1), backlog_.start_of(cut.pause), Phase::kOptimizer);
}

bool TrainingSteps::holds_update(const Cut& cut) {
  if (cut.evidence >= UpdateSign::kOwnMatmuls) {
    evidence_ = std::max(evidence_, cut.evidence);
    if (evidence_ == UpdateSign::kNamed) backlog_.marker().watch().stop();
    return true;
  }
  if (evidence_ >= UpdateSign::kOwnMatmuls) return false;
  if (cut.evidence == UpdateSign::kWeightsWritten) {
    evidence_ = cut.evidence;
    update_size_ = update_size_ == 0 ? cut.size : std::min(update_size_, cut.size);
    return true;
  }
  // Operands are recorded only for the first steps. From then on an update is known by its size.
  if (evidence_ == UpdateSign::kWeightsWritten)
    return 2 * cut.size > update_size_ + std::min(other_size_, update_size_ - 1);
  return least_update_size_ && cut.size >= *least_update_size_;
}

void TrainingSteps::decide_by_size() {
  std::vector<int64_t> sizes;
  sizes.reserve(undecided_.size());
  for (const Cut& cut : undecided_) sizes.push_back(cut.size);
  std::ranges::sort(sizes);

  // Updates are the intervals above the widest gap in size, if they recur evenly. An update is never smaller
  // for being the first, nor for being logged, so only a gap above intervals that do little counts.
  least_update_size_ = 0;
  double widest = 2;
  for (size_t at = 1; at < sizes.size(); ++at) {
    const double ratio = static_cast<double>(sizes[at] + 1) / static_cast<double>(sizes[at - 1] + 1);
    const bool only_first =
        at + 1 == sizes.size() && undecided_.front().size == sizes[at] && sizes.size() > 2;
    if (ratio <= widest || 2 * at + 1 < sizes.size() || sizes[at] < kSmallestUpdate ||
        (only_first && sizes[0] >= kSmallestUpdate))
      continue;
    widest = ratio;
    least_update_size_ = (sizes[at] + sizes[at - 1] + 1) / 2;
  }
  if (!sizes.empty() && sizes.back() >= kSmallestUpdate) update_size_ = sizes.back();

  for (const Cut& cut : std::exchange(undecided_, {})) {
    if (cut.size >= *least_update_size_) {
      // Each step that ends tells more exactly how the next one begins.
      end_step(read_interval(cut.begin, cut.end, true), false);
    } else {
      ++passes_;
    }
  }
}

void TrainingSteps::begin_first_step(const Opening* later, bool cut_short) {
  if (std::exchange(begun_, true)) return;
  const Marks before = backlog_.marks(0, first_backward_);
  size_t forward = find_first_forward(before, later);
  const bool whole = opening_.start == Start::kEarly;
  partial_ = !whole && (cut_short || (later != nullptr && 10 * count_matmuls(before) < 9 * later->matmuls));
  // A profiler is started between two steps, so without a later step to go by all of its first work counts.
  if (partial_ || (!from_start_ && later == nullptr && find_role(before, Role::kUpdate) == before.size()))
    forward = 0;
  if (forward == 0 && !from_start_) return;
  // Allocations without any launch may be the model's, so only the first launch's own result goes with it.
  backlog_.hand_over(backlog_.start_of(backlog_.first_mark() + forward, 1), {.kind = SegmentKind::kStartup});
}

// The mark at which a pause begins, else the next step.
uint64_t TrainingSteps::find_step_end(const Cut& cut, bool last) {
  const Marks tail = backlog_.marks(cut.evidence_end, cut.pause);
  uint64_t end = cut.pause;
  const uint64_t bytes = read_back_bytes(tail);
  const auto saved = [](const Mark& mark) { return large_copy(mark, Role::kReadBack); };
  const bool known_update = cut.evidence != UpdateSign::kNone || usual_tail_;
  const bool checkpoint =
      known_update && bytes > 2 * usual_read_back_bytes_ && std::ranges::count_if(tail, saved) >= 2;
  if (checkpoint)
    end = cut.evidence_end + static_cast<uint64_t>(std::ranges::find_if(tail, saved) - tail.begin());

  if (last || end < cut.forward) {
    const bool usual =
        usual_tail_ && usual_tail_->size() <= tail.size() &&
        std::ranges::equal(*usual_tail_, tail.first(usual_tail_->size()), {}, {}, &Mark::token);
    if (usual) end = cut.evidence_end + usual_tail_->size();
    // Unless it is known to be a checkpoint's, it may be what every step does.
    if (!usual_tail_) usual_read_back_bytes_ = bytes;
    return end;
  }
  usual_read_back_bytes_ = bytes;
  usual_tail_.emplace();
  for (const Mark& mark : tail) usual_tail_->push_back(mark.token);
  if (end > cut.begin)
    usual_trailing_events_ =
        backlog_.start_of(end) - std::min(backlog_.start_of(end), backlog_.end_of(end - 1));
  return end;
}

void TrainingSteps::learn_opening(const Cut& cut) {
  Opening next(backlog_.marks(cut.forward, cut.end), Start::kExact);
  begin_first_step(&next, cut.cut_short);
  // One odd step must not shorten the lead for good.
  const bool same_model = next.matmuls == opening_.matmuls && next.first_matmul < opening_.first_matmul &&
                          !next.marks.back().graph;
  if (opening_.start != Start::kExact || !same_model) opening_ = std::move(next);
}

// Passes that come before every step, in varying numbers, generate its data. An evaluation has a fixed size.
void TrainingSteps::notice_generation(const Cut& cut) {
  const auto [older, old] = latest_matmuls_;
  const int64_t now = count_matmuls(backlog_.marks(cut.pause, cut.end));
  const auto differ = [](int64_t a, int64_t b) { return 8 * std::abs(a - b) > std::max(a, b); };
  generates_ |= older > 0 && differ(older, old) && differ(old, now) && differ(older, now);
  latest_matmuls_ = {old, now};
}

void TrainingSteps::end_step(Cut cut, bool last) {
  if (!last) notice_generation(cut);
  if (generates_ && !last) cut.forward = cut.pause;
  if (last) {
    begin_first_step(nullptr, false);
  } else {
    learn_opening(cut);
  }
  const uint64_t end_mark = find_step_end(cut, last);
  const Marks update = backlog_.marks(cut.begin, cut.evidence_end > cut.begin ? cut.evidence_end : end_mark);
  update_length_ = update.size();
  update_matmuls_ = count_matmuls(update);
  update_hash_ = hash_tokens(update);
  uint64_t end = backlog_.start_of(end_mark);
  // The frees of zero_grad belong to the step; those of the job's exit do not.
  if (last && end_mark > 0) end = std::min(end, backlog_.end_of(end_mark - 1) + usual_trailing_events_);
  backlog_.set_phase(backlog_.end_of(cut.begin - 1), end, Phase::kOptimizer);
  backlog_.hand_over(end, {.kind = SegmentKind::kStep, .partial = std::exchange(partial_, false)});
  if (!last) backlog_.hand_over(backlog_.start_of(cut.forward), {.kind = SegmentKind::kPause});
  usual_passes_ = std::exchange(passes_, 1);
}

void TrainingSteps::hand_over_piece(uint64_t to_event) {
  if (!begun_) {
    std::optional<Opening> later;
    if (!undecided_.empty())
      later.emplace(backlog_.marks(undecided_[0].forward, undecided_[0].end), Start::kExact);
    // A pipeline's later forward passes are fewer than its first.
    begin_first_step(later && later->matmuls == opening_.matmuls ? &*later : nullptr, false);
  }
  passes_ += std::ssize(std::exchange(undecided_, {}));
  backlog_.hand_over(to_event, {.kind = SegmentKind::kStep, .unfinished = true});
}

void TrainingSteps::make_room() {
  release_held_update();
  const bool any_busy =
      std::ranges::any_of(undecided_, [](const Cut& cut) { return cut.size >= kSmallestUpdate; });
  if (any_busy && undecided_.size() > 2 && !backlog_.marker().watch().sees_writes()) decide_by_size();
  if (!paused_) {
    const uint64_t held = backlog_.end_event() - backlog_.first_event();
    // The backward pass that is under way has one mark, which moves along with it.
    const bool in_backward = interval_begin_ >= backlog_.end_mark();
    const uint64_t backward_end =
        interval_begin_ > backlog_.first_mark() ? backlog_.mark(interval_begin_ - 1).event : 0;
    hand_over_piece(in_backward ? backward_end : backlog_.start_of(interval_begin_));
    if (4 * (backlog_.end_event() - backlog_.first_event()) < 3 * held) return;
  }
  shed_interval();
}

// One interval fills the backlog: a huge update, a long pause, or a huge forward pass.
void TrainingSteps::shed_interval() {
  const uint64_t halfway = backlog_.first_event() + (backlog_.end_event() - backlog_.first_event() + 1) / 2;
  const Cut cut = read_interval(interval_begin_, backlog_.end_mark(), false);
  const bool updated = !paused_ && holds_update(cut);
  if (updated && backlog_.start_of(cut.pause) >= halfway) {
    shed_evidence_ = cut.evidence;
    backlog_.set_phase(backlog_.first_event(), halfway, Phase::kOptimizer);
    return hand_over_piece(halfway);
  }
  if (updated) {
    end_step(cut, true);
    shed_evidence_ = UpdateSign::kNone;
    interval_begin_ = backlog_.first_mark();
    // The model's work may be the next step's, unless there is more of it than a step begins with.
    if (count_matmuls(backlog_.marks()) <= opening_.matmuls && opening_.start == Start::kExact &&
        cut.pause < cut.end)
      return hand_over_piece(halfway);
    paused_ = true;
  }
  if (paused_) return backlog_.hand_over(halfway, {.kind = SegmentKind::kPause});
  hand_over_piece(halfway);
}

void TrainingSteps::flush() {
  if (!paused_) {
    Cut cut = read_interval(interval_begin_, backlog_.end_mark(), false);
    cut.size += backlog_.marker().watch().take_dropped_gradients();
    // The trace can end before the annotation or the kernel that would name the update.
    const bool like_update =
        update_length_ > 0 && (evidence_ != UpdateSign::kNone || update_size_ > 0) &&
        hash_tokens(backlog_.marks(cut.begin, cut.begin + update_length_)) == update_hash_;
    bool ends_step = like_update || (cut.evidence != UpdateSign::kNone && holds_update(cut));
    if (like_update && evidence_ >= UpdateSign::kOwnMatmuls)
      cut.evidence_end = std::min(cut.pause, std::max(cut.evidence_end, cut.begin + update_length_));
    if (!ends_step && evidence_ < UpdateSign::kOwnMatmuls) {
      if (evidence_ == UpdateSign::kNone && !least_update_size_) decide_by_size();
      // A lone backward pass with nothing after it may be any part of a step.
      ends_step =
          passes_ >= usual_passes_ && (backlog_.steps() > 0 || cut.size >= kSmallestUpdate || from_start_);
      if (update_size_ > 0 && cut.size == 0) ends_step = false;
      // Nothing shows that a backward pass at the trace's edge had ended.
      partial_ |= !from_start_ && cut.begin == cut.end;
    }
    ends_step = ends_step && completes_step(backward_shapes_);
    release_held_update();
    // Where the last launches' calls are missing, so are their threads, and several steps may run together.
    const bool runs_on =
        !from_start_ && backlog_.steps() > 0 &&
        count_matmuls(backlog_.marks(cut.begin, cut.evidence_end)) > 2 * update_matmuls_ + opening_.matmuls;
    partial_ |= !ends_step || runs_on;
    if (ends_step || backlog_.mid_step()) end_step(cut, true);
  }
  backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kRest});
}

}  // namespace fastmon
