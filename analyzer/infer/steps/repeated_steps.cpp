#include "analyzer/infer/steps/repeated_steps.h"

#include <algorithm>
#include <utility>

namespace fastmon {
namespace {

// Forward passes alone may be an evaluation before training, so they become steps only after this long.
constexpr int64_t kPatienceNs = 20'000'000'000;

}  // namespace

void RepeatedSteps::advance() {
  if (period_) return cut_steps(false);
  const Mark& latest = backlog_.mark(backlog_.end_mark() - 1);
  const int64_t now_ns = backlog_.event(backlog_.end_event() - 1).time_ns;
  if (latest.role == Role::kMatmul && !first_matmul_ns_) {
    first_matmul_ns_ = now_ns;
    next_search_ = backlog_.end_mark() + 64;
  }
  if (!first_matmul_ns_) return;
  const bool overdue = now_ns - *first_matmul_ns_ > kPatienceNs;
  if (backlog_.end_mark() < next_search_ && overdue == patience_ended_) return;
  patience_ended_ = overdue;
  // Searching at growing distances keeps the cost linear.
  next_search_ = backlog_.end_mark() + backlog_.marks().size() / 2 + 64;
  search(false);
}

void RepeatedSteps::search(bool must_decide) {
  const Marks marks = backlog_.marks();
  const bool any_update = find_role(marks, Role::kUpdate) < marks.size();
  if (!must_decide && !any_update && !patience_ended_) return;
  const std::optional<Period> period = find_period(marks, from_start_ && backlog_.steps() == 0);
  if (!period) return;
  // Until many have been seen, they may be micro-batches, or the layers of a slow first pass.
  constexpr size_t kEnoughRepetitions = 4;
  const bool convincing =
      period->updates || (patience_ended_ && marks.size() >= kEnoughRepetitions * period->length);
  if (!must_decide && !convincing) return;
  period_ = period;
  scanned_ = backlog_.first_mark();
  cut_steps(false);
}

void RepeatedSteps::cut_steps(bool stream_ends) {
  for (scanned_ = std::max(scanned_, backlog_.first_mark()); scanned_ + 1 < backlog_.end_mark();) {
    if (pair_at(backlog_.marks(scanned_, scanned_ + 2), 0) != period_->closing_pair) {
      ++scanned_;
      continue;
    }
    uint64_t end = scanned_ + period_->closing.size();
    // The step's last frees are known only once the next step has begun.
    if (end >= backlog_.end_mark() && !stream_ends) return;
    const Marks closing = backlog_.marks(scanned_, end);
    const auto unlike = std::ranges::mismatch(closing, period_->closing, {}, &Mark::token).in1;
    // A kernel may differ with the batch's size, but a fetch or a matmul out of turn begins the next step.
    const auto next = std::ranges::find_if(unlike, closing.end(), [&](const Mark& mark) {
      const uint32_t usual = period_->closing[static_cast<size_t>(&mark - closing.data())];
      return mark.token != usual && (mark.role == Role::kFetch || mark.role == Role::kMatmul);
    });
    end =
        scanned_ + static_cast<uint64_t>((next == closing.end() || period_->trains ? closing.end() : unlike) -
                                         closing.begin());
    cut_step(end);
    scanned_ = std::max({end, scanned_ + 1, backlog_.first_mark()});
  }
  // No next step is there to complete a pair that joins two.
  const Marks rest = backlog_.marks();
  if (stream_ends && period_->closing.size() == 1 && rest.size() >= period_->length)
    cut_step(backlog_.first_mark() + period_->length);
}

void RepeatedSteps::cut_step(uint64_t end) {
  const Period& period = *period_;
  const bool first = backlog_.steps() == 0;
  const SegmentKind outside = first ? SegmentKind::kStartup : SegmentKind::kPause;
  Marks marks = backlog_.marks(0, end);
  const int64_t matmuls = count_matmuls(marks);
  // An evaluation can end as a step does.
  const bool evaluates = period.trains && std::ranges::none_of(marks, &Mark::gradient) &&
                         find_role(marks, Role::kUpdate) == marks.size();
  const bool brief = (period.trains || (first && from_start_)) && 2 * matmuls < period.matmuls;
  if ((evaluates || brief) && (from_start_ || !first))
    return backlog_.hand_over(backlog_.start_of(end), {.kind = outside});

  if (marks.size() > period.length && (first || (period.trains && 20 * matmuls > 21 * period.matmuls))) {
    // Go back by the step's matmuls, then to the mark with which a step begins.
    size_t begin = marks.size();
    for (int64_t left = period.matmuls; begin > 0 && left > 0;) left -= marks[--begin].matmuls;
    const size_t matmul = begin;
    begin = std::min(begin, marks.size() - period.length);
    for (size_t back = 0; back <= std::min(begin, period.length / 4); ++back) {
      if (marks[begin - back].token != period.first_token) continue;
      begin -= back;
      break;
    }
    if (count_matmuls(marks.subspan(begin, matmul - begin)) > 0) begin = matmul;
    backlog_.hand_over(backlog_.start_of(backlog_.first_mark() + begin, 1), {.kind = outside});
  }
  const uint64_t end_event = end < backlog_.end_mark() ? backlog_.start_of(end) : backlog_.end_of(end - 1);
  if (period.trains) set_phases(end, end_event);
  const bool at_edge = first || end == backlog_.end_mark();
  backlog_.hand_over(end_event, {.kind = SegmentKind::kStep,
                                 .partial = at_edge && 10 * matmuls < 9 * period.matmuls,
                                 .repetition = true});
}

// A backward pass runs from a weight's gradient to the last one before the next forward pass.
void RepeatedSteps::set_phases(uint64_t end_mark, uint64_t end_event) {
  const Marks marks = backlog_.marks(0, end_mark);
  const uint64_t base = backlog_.first_mark();
  const size_t first_matmul = find_role(marks, Role::kMatmul);
  size_t begin = marks.size(), end = 0;
  const auto end_pass = [&] {
    if (begin < end)
      backlog_.set_phase(backlog_.start_of(base + begin), backlog_.end_of(base + end - 1), Phase::kBackward);
    begin = marks.size();
  };
  for (size_t at = first_matmul; at < marks.size(); ++at) {
    const Mark &mark = marks[at], &opening = marks[first_matmul];
    if (mark.gradient) {
      begin = std::min(begin, at);
      end = at + 1;
    } else if (mark.role == Role::kFetch ||
               (mark.token == opening.token && mark.detail == opening.detail && mark.detail != 0)) {
      end_pass();
    }
  }
  // The gradient of the first layer's input may follow that of its weight.
  size_t update = find_role(marks, Role::kUpdate, end);
  for (size_t at = end; at < update; ++at) end = marks[at].role == Role::kMatmul ? at + 1 : end;
  if (update == marks.size()) update = end;
  end = update;
  if (end > 0) end_pass();
  backlog_.set_phase(backlog_.start_of(base + update), end_event, Phase::kOptimizer);
}

void RepeatedSteps::make_room() {
  const uint64_t halfway = backlog_.first_event() + (backlog_.end_event() - backlog_.first_event() + 1) / 2;
  // A period that has stopped coming gives way to a new one, unless that is a long evaluation's.
  if (!period_ || !period_->trains) {
    const bool multiplies = find_role(backlog_.marks(), Role::kMatmul) < backlog_.marks().size();
    // Loading a large model repeats as well, so work without matmuls must also have gone on for long.
    const int64_t held_ns =
        backlog_.event(backlog_.end_event() - 1).time_ns - backlog_.event(backlog_.first_event()).time_ns;
    if (multiplies || held_ns > kPatienceNs) search(true);
  }
  if (backlog_.first_event() >= halfway) return;

  // What may be the first forward pass stays for as long as it can.
  const Marks marks = backlog_.marks();
  const size_t matmul = find_role(marks, Role::kMatmul);
  constexpr size_t kLead = 256;
  const uint64_t before_pass = backlog_.start_of(backlog_.first_mark() + matmul - std::min(matmul, kLead));
  const bool frees_enough = 8 * (before_pass - backlog_.first_event()) >= halfway - backlog_.first_event();
  clipped_ |= !frees_enough && matmul < marks.size();
  backlog_.hand_over(frees_enough ? std::min(before_pass, halfway) : halfway,
                     {.kind = backlog_.steps() == 0 ? SegmentKind::kStartup : SegmentKind::kPause});
}

void RepeatedSteps::decide() {
  if (!period_) search(true);
}

void RepeatedSteps::flush() {
  decide();
  if (period_) cut_steps(true);
  backlog_.hand_over(backlog_.end_event(), {.kind = SegmentKind::kRest});
}

}  // namespace fastmon
