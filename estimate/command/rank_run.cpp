#include "estimate/command/rank_run.h"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>

#include "analyzer/infer/figures/units.h"

namespace fastmon {
namespace {

// Why the shim has stopped recording, if it has.
const Notice* end_of_recording(const RankResult& result) {
  const auto found = std::ranges::find_if(result.notices, [](const Notice& notice) {
    return notice.code == "disk_budget" || notice.code == "shim_failed";
  });
  return found != result.notices.end() ? &*found : nullptr;
}

std::string describe_status(int status) {
  if (WIFEXITED(status)) return fmt::format("the job failed with exit code {}", WEXITSTATUS(status));
  return fmt::format("the job was ended by signal {} ({}){}", WTERMSIG(status), strsignal(WTERMSIG(status)),
                     WTERMSIG(status) == SIGKILL ? ", as when this machine runs out of memory" : "");
}

}  // namespace

RankRun::RankRun(const EstimateOptions& options, const RunSetup& setup, JobGuard* guard)
    : options_(options),
      setup_(setup),
      traces_(setup.folders.traces()),
      guard_(guard),
      process_(on_null_gpu(options.card, options.command), job_variables(options, setup), guard) {}

double RankRun::seconds_since(std::chrono::steady_clock::time_point moment) const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - moment).count();
}

bool RankRun::poll() {
  if (over_) return true;
  const bool grew = traces_.refresh(), finished = has_finished();
  journal_ = read_journal(setup_.folders.journal());
  if (!journal_.cuda.empty() && !journal_.cuda.starts_with("12.") && !journal_.cuda.starts_with("13.")) {
    fail(
        "the job's PyTorch is not built for CUDA 12 or 13; such a build, as on PyPI, needs no GPU to "
        "install");
  }
  if (const std::optional<std::string> overflow = guard_ != nullptr ? guard_->overflow() : std::nullopt) {
    stop_at_overflow(*overflow);
  } else if (finished) {
    if (const int status = process_.status().value_or(0); status != 0) fail(describe_status(status));
    stop(RunEnd{});
  } else if (guard_ != nullptr && retries_.is_stuck(guard_->refusals(), process_)) {
    give_up("it was stopped, as it only waited for the network");
  } else if (grew && has_shown_enough()) {
    stop();
  } else if (seconds_since(start_) > options_.timeout_s) {
    give_up(
        fmt::format("it was stopped after {}; --timeout allows more", format_duration(options_.timeout_s)));
  }
  return over_;
}

// A launch script may leave the job running in the background.
bool RankRun::has_finished() {
  const std::optional<int> status = process_.status();
  if (!status || *status != 0) return status.has_value();
  const std::vector<pid_t> living = process_.living();
  const auto runs = [&](const ObservedRank& rank) {
    return std::ranges::count(living, rank.result.process.pid) > 0;
  };
  return living.empty() || (!ranks().empty() && std::ranges::none_of(ranks(), runs));
}

bool RankRun::has_shown_enough() {
  constexpr double kSecondsForLateRanks = 30;
  int settled = 0;
  for (ObservedRank& rank : ranks()) {
    if (const Notice* notice = end_of_recording(rank.result)) {
      rank.end = {EndCause::kCutShort, notice->message};
    } else if (!rank.open) {
      continue;
    } else if (rank.result.steps.empty()) {
      // Without a communicator, it is a device that holds a stray tensor.
      rank.end = rank.result.communicators.empty()
                     ? RunEnd{EndCause::kSettled}
                     : RunEnd{EndCause::kCutShort, "one of the script's ranks had made no step"};
      continue;
    } else if (const auto end = judge_run(rank.result, {journal_.made_optimizer, options_.least_steps})) {
      rank.end = *end;
    } else {
      return false;
    }
    ++settled;
  }
  if (settled == 0) return false;
  if (!first_settled_) first_settled_ = std::chrono::steady_clock::now();
  // Ranks that the script has started do not wait for each other.
  return !journal_.spawns_ranks || settled >= journal_.joined_world ||
         seconds_since(*first_settled_) > kSecondsForLateRanks;
}

void RankRun::give_up(const std::string& reason) { stop(RunEnd{EndCause::kCutShort, reason}); }

void RankRun::stop(const std::optional<RunEnd>& for_all) {
  process_.kill();
  over_ = true;
  if (for_all) traces_.read();
  check_exit_codes(for_all && for_all->cause == EndCause::kFinished);
  for (ObservedRank& rank : ranks()) rank.model = journal_.models[rank.result.process.pid];
  if (!for_all) return;
  if (ranks().empty()) {
    fail(for_all->cause == EndCause::kFinished ? "the job ended without using the GPU"
                                               : "the job had not used the GPU when " + for_all->reason);
  }
  for (ObservedRank& rank : ranks()) {
    const Notice* notice = end_of_recording(rank.result);
    rank.end = notice != nullptr ? RunEnd{EndCause::kCutShort, notice->message} : *for_all;
    if (rank.end.cause == EndCause::kFinished && rank.open) rank.end = judge_abrupt_end(rank.result);
  }
}

// The second update is the first to start with the optimizer's state, and the trace's last step may not be
// whole.
void RankRun::stop_at_overflow(const std::string& overflow) {
  stop(RunEnd{EndCause::kCutShort, "it was stopped when " + overflow});
  for (ObservedRank& rank : ranks()) {
    const bool repeated =
        rank.result.steps.size() > 2 && (updates_weights(rank.result) || !journal_.made_optimizer);
    const bool traced = end_of_recording(rank.result) == nullptr && rank.result.steps.size() >= 2;
    if (traced && (repeated || journal_.updated_twice)) rank.end.cause = EndCause::kScratchFull;
  }
}

// Other processes may fail and mean nothing by it, as a probe for a package does.
void RankRun::check_exit_codes(bool finished) {
  for (const auto& [pid, code] : journal_.failures) {
    const auto is_its = [pid = pid](const ObservedRank& rank) { return rank.result.process.pid == pid; };
    if (std::ranges::any_of(ranks(), is_its) || (finished && pid == journal_.latest_pytorch_pid))
      fail(fmt::format("the script failed with exit code {}", code));
  }
}

void RankRun::fail(const std::string& what) {
  process_.kill();
  traces_.read();
  std::string message =
      fmt::format("no verdict: {}{}", setup_.rank > 0 ? fmt::format("on rank {}, ", setup_.rank) : "", what);
  for (const std::string& call : journal_.missing_calls) message += "\nOn the null GPU, " + call + ".";
  ValueUse values;
  for (const auto& [pid, model] : journal_.models) values.add(model.values);
  Places made_up;
  for (const Places* places : {&values.worst_cases, &values.flags, &values.counts, &values.numbers})
    made_up.insert(places->begin(), places->end());
  if (made_up.empty() && !options_.world_size && journal_.launched_world == 0 &&
      journal_.failures.contains(journal_.latest_pytorch_pid))
    message += "\nIf the script expects a launcher's variables or several cards, give --world-size.";
  int64_t reads = 0;
  for (const ObservedRank& rank : ranks()) reads += std::ssize(rank.use.read_times_ns);
  if (!made_up.empty()) {
    message += fmt::format(
        "\nKernels do not run, so it got made-up values at {}. That may be the cause: they can be out of the "
        "range that it expects, or select more than it expects.",
        format_places(made_up));
  } else if (reads > 0) {
    message += fmt::format(
        "\nIt had read {} back from the device. Kernels do not run, so such values are mostly zero, which "
        "may be the cause.",
        format_plural(reads, "value"));
  }
  if (guard_ != nullptr) {
    for (const std::string& note : guard_->notes(/*failed=*/true)) message += "\n" + note;
    if (journal_.needs_hub && !options_.guard.allow_network)
      message += "\nThe script was kept from the Hugging Face Hub. " + std::string(kDownloadAdvice);
  }
  JobFailure failure(message);
  failure.after_refusal =
      std::ranges::any_of(ranks(), [](const ObservedRank& rank) { return rank.use.refused; });
  failure.overrode_masks = values.overrode_masks;
  throw JobFailure(failure);
}

}  // namespace fastmon
