// Finds steps where a backward thread shows the passes: a step ends in an interval between two backward
// passes that holds an update.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "analyzer/infer/steps/backlog.h"
#include "analyzer/infer/steps/interval.h"

namespace fastmon {

class TrainingSteps {
 public:
  // Begins at the first backward pass. `clipped`: some of the work before it has gone as start-up.
  TrainingSteps(Backlog& backlog, uint64_t first_backward, bool from_start, bool clipped);

  void add_backward(uint64_t mark);
  void make_room();
  void flush();

  // Ends a first step that waits to see whether the next update is another model's.
  void release_held_update();

  bool wants_operands() const;

  // The best sign of an update that was seen. With none, whether some intervals stood out by their size.
  UpdateSign evidence() const { return evidence_; }
  bool found_updates() const { return evidence_ != UpdateSign::kNone || update_size_ > 0; }

 private:
  // An interval, by the numbers of its marks.
  struct Cut {
    uint64_t begin = 0, evidence_end = 0, pause = 0, forward = 0, end = 0;
    UpdateSign evidence = UpdateSign::kNone;
    int64_t size = 0;  // How much it does besides running the model.
    bool cut_short = false;
  };

  Cut read_interval(uint64_t begin, uint64_t end, bool backward_follows);
  bool holds_update(const Cut& cut);
  void add_update(const Cut& cut);
  bool completes_step(uint64_t shapes);
  void keep_in_step(const Cut& cut);
  void decide_by_size();
  void begin_first_step(const Opening* later, bool cut_short);
  uint64_t find_step_end(const Cut& cut, bool last);
  void notice_generation(const Cut& cut);
  void end_step(Cut cut, bool last);
  void learn_opening(const Cut& cut);
  void hand_over_piece(uint64_t to_event);
  void shed_interval();

  Backlog& backlog_;
  const bool from_start_;
  const uint64_t first_backward_;
  Opening opening_;
  bool begun_ = false, partial_ = false;

  uint64_t interval_begin_ = 0;                   // The mark after the latest backward pass.
  UpdateSign shed_evidence_ = UpdateSign::kNone;  // In the part of that interval that had to go early.
  bool paused_ = false;                           // Its step has ended, and a pause is going out in pieces.

  UpdateSign evidence_ = UpdateSign::kNone;
  std::vector<Cut> undecided_;
  std::optional<int64_t> least_update_size_;
  int64_t update_size_ = 0, other_size_ = 0;
  int64_t passes_ = 1, usual_passes_ = 0;

  // Two models that are updated in turn, such as a generator and its critic, make one step.
  uint64_t backward_shapes_ = 0;  // Since the last update.
  uint64_t first_model_shapes_ = 0;
  std::optional<Cut> held_update_;  // The first, until the second shows whether it is another model's.
  int inner_updates_ = 0;

  uint64_t update_length_ = 0, update_hash_ = 0;  // Of the latest update's marks.
  int64_t update_matmuls_ = 0;

  std::array<int64_t, 2> latest_matmuls_{};  // Between each of the latest updates and the next backward pass.
  bool generates_ = false;

  // What a step usually does after the last sign of its update.
  std::optional<std::vector<uint32_t>> usual_tail_;
  uint64_t usual_read_back_bytes_ = 0, usual_trailing_events_ = UINT32_MAX;
};

}  // namespace fastmon
