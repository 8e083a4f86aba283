// Whether this process is one of the tasks that srun or mpirun started, and where to find the others.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace fastmon {

struct TaskPlace {
  int index = 0, count = 1;
  std::string job;                 // The same for all its tasks, and for no others. It may hold a secret.
  std::vector<std::string> hosts;  // Where task 0 may be. None where all tasks share this machine.
  int port = 0;
  std::chrono::milliseconds wait{10'000};  // For a task that does not turn up.
  std::string variable;                    // That which gave the index.
};

using VariableSource = std::function<std::string(const char* name)>;

// Nothing outside a job of several tasks, as in a batch script. Throws std::invalid_argument.
std::optional<TaskPlace> task_place_in(const VariableSource& variable);

// Nothing, too, where a program such as a trainer stands between the launcher and this process.
std::optional<TaskPlace> find_task_place();

}  // namespace fastmon
