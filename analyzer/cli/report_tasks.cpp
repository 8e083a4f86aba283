#include "analyzer/cli/report_tasks.h"

#include <fmt/core.h>

#include "analyzer/cli/report_command.h"
#include "analyzer/gather/leader.h"
#include "analyzer/gather/member.h"
#include "analyzer/gather/team.h"
#include "analyzer/merge/figures/units.h"

namespace fastmon {
namespace {

void tell_of_absent_tasks(const TaskPlace& place, const Team& team) {
  std::vector<int> absent;
  for (int task = 0; task < place.count; ++task) {
    if (task != place.index && !team.members.contains(task)) absent.push_back(task);
  }
  if (absent.empty()) return;
  print_error(fmt::format(
      "{} of the job's {} tasks did not join ({}), so files that only they can reach are left out. {}",
      absent.size(), place.count, format_ranges(absent),
      place.hosts.empty() ? "--alone does not wait for other tasks."
                          : fmt::format("Task 0 is sought at {}:{}; FASTMON_GATHER_ADDRESS names another "
                                        "place, and --alone does not wait.",
                                        place.hosts.back(), place.port)));
}

}  // namespace

void load_among_tasks(const std::vector<std::string>& paths, const std::string& step_kernel,
                      const std::function<void(PackedRun)>& use) {
  const std::optional<TaskPlace> place = find_task_place();
  if (!place) return use(load_run(paths, step_kernel));
  Team team = form_team(*place);
  if (team.leader) return serve_leader(*team.leader, paths, place->wait / 4);
  tell_of_absent_tasks(*place, team);
  Leader leader(std::move(team.members), paths, print_error);
  use(leader.load(step_kernel));
}

}  // namespace fastmon
