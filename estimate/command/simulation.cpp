#include "estimate/command/simulation.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <utility>

#include "estimate/command/rank_run.h"
#include "estimate/command/stages.h"

namespace fastmon {
namespace {

using Clock = std::chrono::steady_clock;

// Stages run one after another. Only one that waits for another's objects stays alive meanwhile, as in an
// interleaved pipeline.
constexpr int kMostAlive = 16;
constexpr size_t kMostRuns = 128;

// Notices a job that waits for what no simulated peer gives, such as a file or a socket.
class IdleWatch {
 public:
  bool due() const { return Clock::now() - since_ > kPeriod; }

  bool was_idle(double cpu_seconds) {
    constexpr double kIdleCpuSeconds = 1.5;  // The shim's own thread takes some.
    since_ = Clock::now();
    return std::abs(cpu_seconds - std::exchange(cpu_seconds_, cpu_seconds)) < kIdleCpuSeconds;
  }

 private:
  static constexpr std::chrono::seconds kPeriod{60};

  Clock::time_point since_ = Clock::now();
  double cpu_seconds_ = 0;
};

struct OrphanKiller {
  ~OrphanKiller() { kill_orphans(); }
};

// A launch script may run several programs in turn as the same rank, and the job needs what the largest does.
void keep_largest_process(std::vector<ObservedRank>& ranks) {
  const auto taken = [](const ObservedRank& rank) {
    return rank.result.tensors.memory.peak_device_bytes.value;
  };
  const int64_t pid = std::ranges::max_element(ranks, {}, taken)->result.process.pid;
  std::erase_if(ranks, [&](const ObservedRank& rank) { return rank.result.process.pid != pid; });
}

bool ended_before_second_update(RankRun& run) {
  const auto short_of_it = [](const ObservedRank& rank) {
    return rank.end.cause == EndCause::kFinished &&
           (!updates_weights(rank.result) ||
            std::ranges::count(rank.result.steps, false, &Step::partial) < 2);
  };
  return run.journal().made_optimizer && !run.journal().updated_twice &&
         std::ranges::all_of(run.ranks(), short_of_it);
}

// A script of one step is what it is, unless a value that it read may have ended it.
std::string doubt_of_early_end(const ObservedRank& rank) {
  if (rank.model.trained == 0 && !updates_weights(rank.result))
    return "the script made an optimizer, but never updated its weights";
  return rank.use.read_times_ns.empty() ? ""
                                        : "it ended after one update, perhaps by a value that is not real";
}

void add_caveats(RankRun& run, std::vector<Notice>& caveats) {
  const auto add = [&](const Notice& caveat) {
    if (std::ranges::count(caveats, caveat.message, &Notice::message) == 0) caveats.push_back(caveat);
  };
  for (const std::string& call : run.journal().missing_calls)
    add({"missing_call",
         "On the null GPU, " + call + ". The job went on without it, perhaps by another path."});
  if (ended_before_second_update(run)) {
    add({"ended_early",
         "The script ended before its second update of the weights. That step is the first to start with the "
         "optimizer's state, and usually needs more."});
    for (ObservedRank& rank : run.ranks()) {
      std::string& doubt = rank.model.values.doubt;
      if (doubt.empty()) doubt = doubt_of_early_end(rank);
    }
  }
}

class Simulation {
 public:
  Simulation(const EstimateOptions& options, const std::filesystem::path& session, bool refuses_once)
      : options_(options), session_(session), folder_(session), refuses_once_(refuses_once) {}

  SimulatedJob run(const ProcessKeeper& keeper) {
    for (waiting_ = {options_.rank.value_or(0)}; !waiting_.empty() && runs_.size() < kMostRuns;) {
      start(*waiting_.begin());
      while (alive() > 0) {
        keeper.rest();
        poll();
      }
    }
    return result();
  }

 private:
  int64_t alive() const {
    return std::ranges::count_if(runs_, [](const auto& entry) { return !entry.second.over(); });
  }

  // The ranks' Python looks for these files.
  void announce(const char* state, int rank) const {
    const std::ofstream mark(folder_.path() / "mail" / fmt::format("{}-{}", state, rank));
  }

  // A rank finds the data that earlier ones have prepared. It must not resume from their checkpoints, which
  // in a real job would be yet to come.
  void prepare_guard() {
    if (!guard_ || guard_->overflow()) guard_.emplace(options_.guard, session_, FastmonFiles::kDiscarded);
    for (const auto& [rank, run] : runs_) {
      if (const std::chrono::nanoseconds update(run.journal().first_update_ns); update.count() > 0)
        guard_->undo_since(Clock::time_point(update));
    }
  }

  void start(int rank) {
    waiting_.erase(rank);
    idle_ = {};  // The last reading was of other processes.
    if (!runs_.empty()) fmt::print(stderr, "fastmon: running rank {} too\n", rank);
    const RunSetup setup{rank, {session_, folder_.path(), rank}, refuses_once_};
    announce("started", rank);
    if (!options_.guard.unguarded && alive() == 0) prepare_guard();
    runs_.try_emplace(rank, options_, setup, guard_ ? &*guard_ : nullptr);
  }

  void poll() {
    std::set<int> needed;
    for (auto& [rank, run] : runs_) {
      if (run.over()) continue;
      if (run.poll()) {
        conclude(rank, run);
      } else {
        needed.insert(run.journal().needed_ranks.begin(), run.journal().needed_ranks.end());
      }
    }
    for (const int rank : needed) {
      if (runs_.contains(rank) || refused_.contains(rank)) continue;
      if (alive() < kMostAlive) {
        start(rank);
      } else {
        refused_.insert(rank);
        announce("over", rank);
      }
    }
    if (idle_.due()) stop_if_idle();
  }

  void stop_if_idle() {
    double cpu_seconds = 0;
    for (const auto& [rank, run] : runs_) cpu_seconds += run.over() ? 0 : run.cpu_seconds();
    if (!idle_.was_idle(cpu_seconds)) return;
    for (auto& [rank, run] : runs_) {
      if (run.over() || !run.has_begun()) continue;
      run.give_up("it had been idle for a minute, perhaps waiting for another rank");
      conclude(rank, run);
    }
  }

  void conclude(int rank, RankRun& run) {
    announce("over", rank);
    if (!run.journal().spawns_ranks) keep_largest_process(run.ranks());
    if (options_.rank || run.journal().spawns_ranks) return;
    const RankModel& model = run.ranks().front().result.tensors.model;
    for (const int stage : neighbouring_stages(model, run.journal().transfers, pipeline_)) {
      pipeline_ = true;
      if (!runs_.contains(stage)) waiting_.insert(stage);
    }
  }

  void check_world(const Journal& journal, std::vector<Notice>& caveats) const {
    const int asked = options_.world_size.value_or(journal.launched_world);
    if (options_.rank > 0 && asked == 0) throw std::invalid_argument("--rank needs --world-size or torchrun");
    if (asked <= 1 || journal.joined_world == asked) return;
    caveats.push_back(
        {"other_world_size",
         journal.joined_world == 0
             ? fmt::format("The script made no process group, so it ran as one GPU and not as one of {}.",
                           asked)
             : fmt::format("The script chose a world of {} ranks, not {}.", journal.joined_world, asked)});
  }

  SimulatedJob result() {
    SimulatedJob job;
    check_world(runs_.at(options_.rank.value_or(0)).journal(), job.caveats);
    for (auto& [rank, run] : runs_) {
      if (options_.rank.value_or(rank) != rank) continue;
      add_caveats(run, job.caveats);
      std::ranges::move(run.ranks(), std::back_inserter(job.ranks));
    }
    if (guard_) {
      for (std::string& note : guard_->notes()) job.caveats.push_back({"guard", std::move(note)});
    }
    if (!waiting_.empty())
      job.ranks.back().end = {EndCause::kCutShort, "the pipeline has more stages than are run"};
    return job;
  }

  const EstimateOptions& options_;
  const std::filesystem::path& session_;
  const ScratchFolder folder_;
  const OrphanKiller orphans_;  // After the runs have ended, and before the folder goes.
  const bool refuses_once_;
  std::optional<JobGuard> guard_;
  std::map<int, RankRun> runs_;
  std::set<int> waiting_, refused_;
  bool pipeline_ = false;
  IdleWatch idle_;
};

}  // namespace

SimulatedJob Simulator::run(const EstimateOptions& options) const {
  try {
    return Simulation(options, session_.path(), true).run(keeper_);
  } catch (const JobFailure& failure) {
    if (!failure.after_refusal) throw;
  }
  fmt::print(stderr, "fastmon: the job gave up when the card was full; running it again without a limit\n");
  return Simulation(options, session_.path(), false).run(keeper_);
}

}  // namespace fastmon
