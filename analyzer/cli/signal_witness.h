// The kernel does not say whether a signal went to one process, to its group or to every process of a job. A
// witness tells them apart: it is an idle child process, which nobody has a reason to signal by itself.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <vector>

namespace fastmon {

class SignalWitness {
 public:
  using Clock = std::chrono::steady_clock;
  enum class Group : bool { kOurs, kOwn };

  // The caller has blocked every signal. If no process can be started, the witness sees nothing.
  explicit SignalWitness(Group group);
  SignalWitness(const SignalWitness&) = delete;
  ~SignalWitness();

  // Readable when there is something to collect. Negative once the witness is gone.
  int descriptor() const { return pipe_; }
  void collect(Clock::time_point now);

  // Whether it got that signal within `margin` of that time. Claims the sighting.
  bool saw(int signal, Clock::time_point time, Clock::duration margin);

  // The same, among the sightings that have not been claimed.
  bool saw_another(int signal, Clock::time_point time, Clock::duration margin);

 private:
  struct Sighting {
    int signal;
    Clock::time_point time;
    bool claimed;
  };

  bool claim(int signal, Clock::time_point time, Clock::duration margin, bool again);

  pid_t process_ = -1;
  int pipe_ = -1;
  std::vector<Sighting> sightings_;
};

// Forks a helper that dies with this process. Returns as fork does.
pid_t fork_helper();

}  // namespace fastmon
