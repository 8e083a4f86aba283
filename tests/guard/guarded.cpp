// Runs a command under the guard alone, and prints the guard's notes.
// Usage: guarded not-started|early|enough SCRATCH COMMAND...
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "analyzer/guard/job_guard.h"
#include "analyzer/guard/trackers.h"

int main(int count, char** words) {
  using fastmon::JobProgress;
  const std::string stage = words[1];
  const auto progress = [&] {
    if (stage == "not-started") return JobProgress::kNotStarted;
    return stage == "early" ? JobProgress::kEarly : JobProgress::kEnough;
  };
  fastmon::JobGuard guard({{words + 3, words + count}, words[2], progress});
  const pid_t child = fork();
  if (child == 0) {
    fastmon::switch_trackers_off(words[2]);
    guard.confine();
    execvp(words[3], words + 3);
    _exit(127);
  }
  guard.serve();
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (guard.stopped_at()) kill(child, SIGKILL);
    usleep(5000);
  }
  for (const std::string& note : guard_notes(guard.finish())) std::puts(note.c_str());
  return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}
