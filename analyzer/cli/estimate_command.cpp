#include "analyzer/cli/estimate_command.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "analyzer/cli/run_command.h"
#include "analyzer/estimate/cards.h"
#include "analyzer/estimate/figures.h"
#include "analyzer/estimate/search.h"
#include "analyzer/render/json/estimate.h"
#include "analyzer/render/terminal/estimate.h"

namespace fastmon {
namespace {

void check_command(const std::vector<std::string>& command) {
  if (command.empty()) throw std::invalid_argument("no command to run; put it after --");
  // The job would start where the null GPU and its simulated peers are not.
  constexpr std::array kRemote = {"srun", "sbatch", "salloc", "ssh", "docker", "podman", "kubectl"};
  const std::string program = std::filesystem::path(command[0]).filename();
  if (std::ranges::count(kRemote, program) > 0) {
    throw std::invalid_argument(
        program + " would start the job elsewhere; give the command that it runs, and --world-size");
  }
}

EstimateOptions checked_options(const EstimateRequest& request) {
  EstimateOptions options = request.options;
  options.card = card_named(options.card);
  check_command(options.command);
  if (options.rank && options.world_size && *options.rank >= *options.world_size)
    throw std::invalid_argument(
        fmt::format("there is no rank {} in a job of {}", *options.rank, *options.world_size));
  if (request.allowance_gib) options.allowance = {std::llround(*request.allowance_gib * 1024), 0};
  if (!request.search.empty() && with_value(options.command, 0) == options.command)
    throw std::invalid_argument("--search needs {} in the command, where the value goes");
  return options;
}

Estimate run_estimate(const EstimateOptions& options, const std::string& search) {
  const SearchRange range = search.empty() ? SearchRange{} : parse_range(search);
  const Simulator simulator;
  if (search.empty()) return make_estimate(simulator.run(options), options.allowance);
  return search_largest(range, [&](int64_t value) {
    EstimateOptions trial = options;
    trial.command = with_value(options.command, value);
    fmt::print(stderr, "fastmon: trying {}\n", value);
    return make_estimate(simulator.run(trial), options.allowance);
  });
}

}  // namespace

ExitCode print_estimate(const EstimateRequest& request, std::FILE* out) try {
  const Estimate estimate = run_estimate(checked_options(request), request.search);
  if (request.json) {
    write_json(estimate, out);
  } else {
    fmt::print(out, "{}", render_terminal(estimate, {wants_colour(out)}));
  }
  if (std::fflush(out) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write the estimate");
  return std::array{kExitOk, kExitRegression, kExitError}[static_cast<size_t>(estimate.fit)];
} catch (const Interrupted& interruption) {
  leave_as({.signal = interruption.signal});
  return kExitError;
}

void run_on_null_gpu(const std::string& card, const std::vector<std::string>& command) {
  if (command.empty()) throw std::invalid_argument("no command to run; put it after --");
  become(on_null_gpu(card_named(card), command));
}

}  // namespace fastmon
