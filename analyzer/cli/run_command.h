// `fastmon run`: starts a command with the shim preloaded, and is otherwise as if it were not there.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace fastmon {

struct RunOutcome {
  int exit_code = 0;
  int signal = 0;                   // That ended the command; 0 if it exited.
  std::vector<std::string> traces;  // Of its run, other nodes' included where they share the folder.
};

// Runs the command, calls `report` or says why there is no trace, and ends this process as the command ended.
[[noreturn]] void run_command(const std::vector<std::string>& command,
                              const std::function<void(const RunOutcome&)>& report);

// Ends this process by the command's signal, or returns its exit code.
int leave_as(const RunOutcome& outcome);

}  // namespace fastmon
