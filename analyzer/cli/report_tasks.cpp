#include "analyzer/cli/report_tasks.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/read/files/find_traces.h"
#include "analyzer/read/input_error.h"
#include "analyzer/read/reduce/file_sharers.h"
#include "analyzer/report/report.h"

namespace fastmon {
namespace {

// Where no trace states the job's size, the report takes the ranks that it has for all.
bool states_job_size(const Report& report) {
  return std::ranges::any_of(report.ranks, [&](const RankReport& rank) {
    return rank.result.process.world_size ||
           std::ranges::count(rank.result.communicators, report.world_size, &Communicator::size) > 0;
  });
}

}  // namespace

void report_among_tasks(const std::vector<std::string>& paths, const std::function<Report()>& make,
                        const std::function<void(const Report&)>& show) {
  const std::optional<TaskPlace> place = find_task_place();
  if (!place || !is_started_by_launcher(*place) || std::ranges::any_of(paths, is_pipe)) return show(make());
  const FileSharers sharers(*place, paths);
  if (!sharers.stands_in_for(0)) return;
  const auto refusal = [&](const std::string& cause) {
    return InputError(fmt::format(
        "Task {} of {}, on {}: {}\nFor the whole job, run: {} fastmon reduce PATH | fastmon report -\n"
        "For only what a task sees, add --alone.",
        place->index, place->count, this_node(), cause,
        place->variable == "SLURM_PROCID" || !place->node_list.empty() ? "srun --ntasks-per-node=1"
                                                                       : "mpirun ..."));
  };
  const Report report = [&] {
    try {
      return make();
    } catch (const InputError& error) {
      throw refusal(error.what());
    }
  }();
  if (!states_job_size(report)) throw refusal("the traces here do not say whether other nodes have more.");
  if (std::ssize(report.ranks) < report.world_size)
    throw refusal(
        fmt::format("only {} of the job's {} ranks are here.", report.ranks.size(), report.world_size));
  show(report);
}

}  // namespace fastmon
