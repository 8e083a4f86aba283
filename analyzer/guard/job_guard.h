// Keeps a job whose values are meaningless from harming its user's files. See docs/estimate-safety.md.
//
// The kernel hands each of the job's calls on a path to a thread of this process. Unlike a preloaded library,
// that holds for static programs, raw system calls and children with another environment, and the calls fail
// once this process is gone.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fastmon {

// What becomes of a save depends on how far the job is.
enum class JobProgress : uint8_t {
  kNotStarted,  // The device is unused, so the data is real, and stays.
  kEarly,       // Stopping would leave no estimate. The save is discarded.
  kEnough,      // The job is stopped before the save.
};

struct GuardOptions {
  std::vector<std::string> command;
  std::string scratch;                    // A folder that the caller removes. Its tmp/ is the job's TMPDIR.
  std::function<JobProgress()> progress;  // Called on the guard's thread, while the saving thread waits.
};

struct GuardOutcome {
  std::optional<std::string> stopped_at;  // Where the job was about to save.
  std::vector<std::string> discarded;     // Its earlier saves.
  std::vector<std::string> kept;          // Existing files that it would have changed or deleted.
  std::vector<std::string> refused;       // Files too large to copy, which it could not open for update.
  std::vector<std::string> added;         // New files that stay among the user's.
};

// Guards one run of a job: construct, fork, `confine` in the child and `serve` in the parent.
class JobGuard {
 public:
  explicit JobGuard(GuardOptions options);
  ~JobGuard();

  // The last call before exec.
  void confine();

  // Throws InputError, and the child exits, if the kernel cannot guard it.
  void serve();

  // Once this has a value, the saving thread waits for good, and the caller should end the job.
  std::optional<std::string> stopped_at() const;

  // Call it when the job is dead. Removes the discarded saves.
  GuardOutcome finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Sentences for the user, none if the guard had nothing to do.
std::vector<std::string> guard_notes(const GuardOutcome& outcome);

}  // namespace fastmon
