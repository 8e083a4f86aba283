// Lets inference run to its end and then go on as if it had not.
#pragma once

#include <memory>
#include <utility>

namespace fastmon {

// Undoes all that happens to an object while it lasts. The parts of inference refer to each other, so a copy
// would work on the original's parts. Instead the copy takes the original's place, and later gives it back.
template <typename State>
class Rehearsal {
 public:
  explicit Rehearsal(State& state) : Rehearsal(state, State(state)) {}
  ~Rehearsal() { replace_with(std::move(original_)); }

  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;

 private:
  Rehearsal(State& state, State&& copy) : place_(&state), original_(std::move(state)) {
    replace_with(std::move(copy));
  }

  void replace_with(State&& state) {
    std::destroy_at(place_);
    std::construct_at(place_, std::move(state));
  }

  State* place_;
  State original_;
};

}  // namespace fastmon
