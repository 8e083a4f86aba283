// Whether this process is one of the tasks that srun or mpirun started, and which.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace fastmon {

struct TaskPlace {
  int index = 0, count = 1;
  std::string launch;     // The same for all its tasks.
  std::string node_list;  // As Slurm writes it. Empty if not known.
  std::string variable;   // That which gave the index.
};

using VariableSource = std::function<std::string(const char* name)>;

// Nothing outside a launch of several tasks, as in a batch script.
std::optional<TaskPlace> task_place_in(const VariableSource& variable);
std::optional<TaskPlace> find_task_place();

// False where a program such as a trainer stands between the launcher and this process.
bool is_started_by_launcher(const TaskPlace& place);

// As Slurm calls it, or else the host's name.
std::string this_node();

}  // namespace fastmon
