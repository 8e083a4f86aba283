#include "analyzer/gather/task_place.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace fastmon {
namespace {

template <typename Number = int>
std::optional<Number> number_in(std::string_view text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && end == text.end() && number >= 0 ? std::optional(number) : std::nullopt;
}

// The first of "rack[1-2]-n[08-11,20],x", as Slurm lists hosts, or of "n[2:8-11]", as Open MPI does.
std::string first_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list[0] != ',' && list[0] != '@') {
    const size_t close = list.find(']');
    if (list[0] != '[' || close == std::string_view::npos) {
      host += list[0];
      list.remove_prefix(1);
      continue;
    }
    std::string_view first = list.substr(1, list.find_first_of("-,]") - 1);
    if (const size_t colon = first.find(':'); colon != std::string_view::npos) {
      const size_t digits = std::min<size_t>(number_in(first.substr(0, colon)).value_or(0), 16);
      first.remove_prefix(colon + 1);
      host.append(digits - std::min(digits, first.size()), '0');
    }
    host += first;
    list.remove_prefix(close + 1);
  }
  return host;
}

// Task 0 runs beside mpirun or, if no task does, on the first of the other hosts.
std::vector<std::string> open_mpi_hosts(const VariableSource& variable) {
  std::vector<std::string> hosts;
  // "1234.0;tcp://10.0.0.1,10.1.0.1:5678"
  const std::string uri = variable("OMPI_MCA_orte_hnp_uri");
  if (const size_t at = uri.find("tcp://"); at != std::string::npos) {
    std::istringstream addresses(uri.substr(at + 6, uri.find(':', at + 6) - at - 6));
    for (std::string address; std::getline(addresses, address, ',');) hosts.push_back(address);
  }
  // From Open MPI 5 on: "prterun-HOST-PID@1".
  if (const std::string name = variable("PMIX_NAMESPACE"); name.find('-') != name.rfind('-'))
    hosts.push_back(name.substr(name.find('-') + 1, name.rfind('-') - name.find('-') - 1));
  // "login,node[2:1-8]@0(9)", where mpirun's own host comes first.
  const std::string nodes = variable("OMPI_MCA_orte_node_regex");
  const size_t comma = nodes.find(','), open = nodes.find('[');
  if (open < comma) {
    hosts.push_back(first_host(nodes));
  } else if (comma != std::string::npos) {
    hosts.push_back(first_host(std::string_view(nodes).substr(comma + 1)));
  }
  return hosts;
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
    place->job = variable("PMIX_NAMESPACE") + variable("OMPI_MCA_orte_precondition_transports");
    if (number_in(variable("OMPI_COMM_WORLD_LOCAL_SIZE")).value_or(place->count) < place->count)
      place->hosts = open_mpi_hosts(variable);
    return place;
  }
  place = numbered(variable, "PMI_RANK", "PMI_SIZE");
  if (!place && !step.empty()) place = numbered(variable, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (!place && !step.empty()) place = numbered(variable, "SLURM_PROCID", "SLURM_NTASKS");
  if (!place) return std::nullopt;
  place->job = step;
  const std::string nodes = variable("SLURM_STEP_NODELIST");
  if (!step.empty() && first_host(nodes) != nodes) place->hosts = {first_host(nodes)};
  return place;
}

void apply_settings(const VariableSource& variable, TaskPlace& place) {
  // Below the ports that Linux hands out for outgoing connections.
  constexpr uint64_t kFirstPort = 20'000, kPorts = 12'000;
  place.port = static_cast<int>(kFirstPort + std::hash<std::string>()(place.job) % kPorts);
  if (const std::string address = variable("FASTMON_GATHER_ADDRESS"); !address.empty()) {
    const size_t colon = address.find(':');
    if (colon != std::string::npos) place.port = number_in<uint16_t>(address.substr(colon + 1)).value_or(0);
    if (colon == 0 || place.port == 0)
      throw std::invalid_argument("FASTMON_GATHER_ADDRESS needs HOST or HOST:PORT, not \"" + address + "\"");
    place.hosts = {address.substr(0, colon)};
  }
  if (const std::string wait = variable("FASTMON_GATHER_WAIT"); !wait.empty()) {
    const double seconds = number_in<double>(wait).value_or(0);
    if (seconds < 0.1 || seconds > 86'400)
      throw std::invalid_argument("FASTMON_GATHER_WAIT needs seconds from 0.1 to 86400, not \"" + wait +
                                  "\"");
    place.wait = std::chrono::milliseconds(static_cast<int64_t>(seconds * 1000));
  }
}

std::string proc_path(pid_t pid, const char* file) { return "/proc/" + std::to_string(pid) + "/" + file; }

pid_t parent_of(pid_t pid) {
  std::string stat;
  std::getline(std::ifstream(proc_path(pid, "stat")), stat, '\0');
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  char state = 0;
  pid_t parent = 0;
  fields >> state >> parent;
  return parent;
}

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
  if (!place || place->count == 1) return std::nullopt;
  apply_settings(variable, *place);
  return place;
}

std::optional<TaskPlace> find_task_place() {
  std::optional<TaskPlace> place = task_place_in([](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value != nullptr ? value : "");
  });
  if (!place) return std::nullopt;
  pid_t ancestor = getppid();
  for (; ancestor > 1 && started_with(ancestor, place->variable); ancestor = parent_of(ancestor)) {
    if (!only_starts_commands(ancestor)) return std::nullopt;
  }
  // MPICH's mpirun names no job, but all its tasks on a machine descend from one process.
  if (place->job.empty() && place->hosts.empty()) place->job = std::to_string(ancestor);
  return place;
}

}  // namespace fastmon
