#include "analyzer/read/reduce/task_place.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <filesystem>
#include <fstream>

#include "fastmon/environment.h"
#include "fastmon/process_stat.h"

namespace fastmon {
namespace {

std::optional<int> number_in(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && end == text.end() && number >= 0 ? std::optional(number) : std::nullopt;
}

std::string slurm_step(const VariableSource& variable) {
  // A batch script is no step, and those of interactive shells have numbers beyond an int.
  const std::string step = variable("SLURM_STEP_ID"), job = variable("SLURM_JOB_ID");
  return !job.empty() && number_in(step) && variable("SLURM_PTY_PORT").empty() ? job + "." + step : "";
}

std::optional<TaskPlace> numbered(const VariableSource& variable, const char* index_name,
                                  const char* count_name) {
  const std::optional<int> index = number_in(variable(index_name)), count = number_in(variable(count_name));
  if (!index || !count || *index >= *count) return std::nullopt;
  return TaskPlace{.index = *index, .count = *count, .variable = index_name};
}

// The innermost launcher comes first: mpirun may itself start its daemons with srun.
std::optional<TaskPlace> from_launcher(const VariableSource& variable) {
  const std::string step = slurm_step(variable);
  std::optional<TaskPlace> place = numbered(variable, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  if (place) {
    place->launch = variable("PMIX_NAMESPACE");
    return place;
  }
  place = numbered(variable, "PMI_RANK", "PMI_SIZE");
  if (!place && !step.empty()) place = numbered(variable, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (!place && !step.empty()) place = numbered(variable, "SLURM_PROCID", "SLURM_NTASKS");
  if (!place || step.empty()) return place;
  place->launch = step;
  place->node_list = variable("SLURM_STEP_NODELIST");
  return place;
}

std::string proc_path(pid_t pid, const char* file) { return "/proc/" + std::to_string(pid) + "/" + file; }

pid_t parent_of(pid_t pid) { return read_process_stat(pid).value_or(ProcessStat{}).parent; }

bool started_with(pid_t pid, const std::string& name) {
  std::ifstream variables(proc_path(pid, "environ"));
  for (std::string entry; std::getline(variables, entry, '\0');) {
    if (entry.starts_with(name + "=")) return true;
  }
  return false;
}

// Programs that only start another, and so may do it in every task.
bool only_starts_commands(pid_t pid) {
  constexpr auto kStarters =
      std::to_array<std::string_view>({"sh", "bash", "dash", "zsh", "ksh", "tcsh", "fish", "busybox", "time",
                                       "timeout", "uv", "starter", "starter-suid"});
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink(proc_path(pid, "exe"), error);
  return error || std::ranges::count(kStarters, program.filename().string()) > 0;
}

}  // namespace

std::optional<TaskPlace> task_place_in(const VariableSource& variable) {
  std::optional<TaskPlace> place = from_launcher(variable);
  return place && place->count > 1 ? place : std::nullopt;
}

std::optional<TaskPlace> find_task_place() {
  return task_place_in([](const char* name) { return environment(name); });
}

bool is_started_by_launcher(const TaskPlace& place) {
  for (pid_t ancestor = getppid(); ancestor > 1 && started_with(ancestor, place.variable);
       ancestor = parent_of(ancestor)) {
    if (!only_starts_commands(ancestor)) return false;
  }
  return true;
}

std::string this_node() {
  // mpirun hands a batch script's variables on to other nodes, but only a step sets them for its own.
  const bool in_step = !environment("SLURM_STEP_ID").empty() && !environment("SLURMD_NODENAME").empty();
  if (in_step) return environment("SLURMD_NODENAME");
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

}  // namespace fastmon
