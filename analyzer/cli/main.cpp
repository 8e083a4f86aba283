// The `fastmon` command line. This is the only file that includes CLI11.
#include <CLI/CLI.hpp>

#include "analyzer/cli/report_command.h"
#include "analyzer/cli/run_command.h"

namespace fastmon {
namespace {

void add_report_flags(CLI::App& command, ReportFlags& flags) {
  command.add_flag("--json", flags.json, "Print JSON instead of text");
  command.add_flag("--details", flags.details, "Show what does not fit on one screen");
  command.add_option("--attention", flags.attention, "full: count masked attention too, as PaLM does")
      ->check(CLI::IsMember({"unmasked", "full"}).description(""))
      ->type_name("unmasked|full");
  command.add_option("--peak-tflops", flags.peak_tflops, "The GPU's dense peak: 312, or bf16=312,fp32=19.5")
      ->type_name("PEAK");
  const char* group = "What you know better than the trace (marked as declared)";
  command.add_option("--step-kernel", flags.step_kernel, "Steps end after kernels with this in their name")
      ->type_name("NAME")
      ->group(group);
  command
      .add_option("--flops-per-step", flags.flops_per_step, "The whole job's model FLOPs: 6e15, or fp8=6e15")
      ->type_name("FLOPS")
      ->group(group);
  command.add_option("--parameters", flags.parameters, "The model's size: 124439808, or 7e9")
      ->type_name("COUNT")
      ->group(group);
}

CLI::App* add_report(CLI::App& app, ReportRequest& request) {
  CLI::App* command = app.add_subcommand("report", "Explain a run from its traces");
  command->add_option("PATH", request.paths, "Files, folders or globs; by default the newest run")
      ->type_name("");
  add_report_flags(*command, request.flags);
  command->footer(
      "Reads the traces of libfastmon.so, torch.profiler and Nsight Systems (SQLite).\n\n"
      "Examples:\n"
      "  fastmon report\n"
      "  fastmon report profiles/rank*.json.gz --json | jq .summary.mfu");
  return command;
}

CLI::App* add_diff(CLI::App& app, DiffRequest& request) {
  CLI::App* command = app.add_subcommand("diff", "Show what changed between two runs");
  command->add_option("BEFORE", request.before, "A run's traces, or its saved report --json")
      ->required()
      ->type_name("");
  command->add_option("AFTER", request.after, "The same, of the run to hold against it")
      ->required()
      ->type_name("");
  command->add_option("--fail-on", request.fail_on, "Exit with 1 if a figure is worse by more than this")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("[FIGURE=]N%");
  add_report_flags(*command, request.flags);
  command->footer(
      "FIGURE is step-time, tokens, mfu or memory; without one, the limit is for each.\n\n"
      "Example:\n"
      "  fastmon diff baseline.json traces/ --fail-on step-time=3%,memory=10%");
  return command;
}

// For the help and the errors only: see job_in().
void add_run(CLI::App& app) {
  CLI::App* command = app.add_subcommand("run", "Run a command under fastmon, then print its report");
  command->add_option("COMMAND", "The job, after --")->required()->type_name("");
  command->footer(
      "The report goes to stderr. The exit code is the command's.\n\n"
      "Example:\n"
      "  fastmon run -- torchrun --nproc-per-node 8 train.py");
}

// The words of `fastmon run [--] COMMAND…`. CLI11 would take an argument such as "[a,b]" for a list.
std::vector<std::string> job_in(const std::vector<std::string>& words) {
  if (words.size() < 3 || words[1] != "run" || (words[2].starts_with('-') && words[2] != "--")) return {};
  return {words.begin() + (words[2] == "--" ? 3 : 2), words.end()};
}

// Whatever becomes of the report, the job's own outcome is what the caller gets.
int run_and_report(const std::vector<std::string>& command) {
  const RunOutcome outcome = run_command(command);
  try {
    if (!outcome.traces.empty()) print_report({outcome.traces}, stderr);
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return leave_as(outcome);
}

int run_cli(int argc, char** argv) {
  if (const std::vector<std::string> job = job_in({argv, argv + argc}); !job.empty())
    return run_and_report(job);

  CLI::App app("Model size, memory and MFU of a GPU job, with no change to its code.", "fastmon");
  app.set_version_flag("--version", "fastmon " FASTMON_VERSION, "Print the version and exit");
  app.require_subcommand(0, 1);
  ReportRequest report;
  DiffRequest diff;
  add_run(app);
  const CLI::App* report_command = add_report(app, report);
  const CLI::App* diff_command = add_diff(app, diff);
  app.footer(
      "Example:\n"
      "  LD_PRELOAD=libfastmon.so torchrun --nproc-per-node 8 train.py\n"
      "  fastmon report");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kExitOk : kExitError;
  }

  if (diff_command->parsed()) return print_diff(diff, stdout);
  if (report_command->parsed()) {
    print_report(report, stdout);
    return kExitOk;
  }
  std::fputs(app.help().c_str(), stderr);
  return kExitError;
}

}  // namespace
}  // namespace fastmon

int main(int argc, char** argv) {
  try {
    return fastmon::run_cli(argc, argv);
  } catch (const std::exception& error) {
    fastmon::print_error(error.what());
    return fastmon::kExitError;
  }
}
