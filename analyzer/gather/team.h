// Brings together the tasks of a job that run `fastmon report`.
#pragma once

#include <map>
#include <optional>

#include "analyzer/gather/link.h"
#include "analyzer/gather/task_place.h"

namespace fastmon {

struct Team {
  std::optional<TaskLink> leader;   // Absent in the task that leads.
  std::map<int, TaskLink> members;  // By index: the others, in the task that leads.
};

// Task 0 leads. Without it, each machine's tasks follow the first that gives up waiting for it.
Team form_team(const TaskPlace& place);

}  // namespace fastmon
