#include "analyzer/report/postmortem/diagnose.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "analyzer/report/postmortem/faults.h"
#include "analyzer/report/postmortem/killed.h"
#include "analyzer/report/postmortem/untraced.h"
#include "fastmon/thresholds.h"

namespace fastmon {
namespace postmortem {
namespace {

bool ended_well(Rank rank) {
  return heartbeat_of(rank).life == Life::kExited && heartbeat_of(rank).exit_code.value_or(0) == 0;
}

// Silence alone proves a death on another host only after a long time.
void bury_those_seen_to_end(std::vector<RankReport>& ranks) {
  std::set<std::pair<std::string_view, int64_t>> gone;
  for (const RankReport& rank : ranks) {
    for (const WitnessedEnd& end : heartbeat_of(&rank).witnessed)
      gone.emplace(heartbeat_of(&rank).machine, end.pid);
  }
  for (RankReport& rank : ranks) {
    Heartbeat& beat = rank.result.vitals.heartbeat;
    if (beat.life == Life::kAlive && gone.contains({beat.machine, beat.pid})) beat.life = Life::kDead;
  }
}

// A partial copy of one trace, beside others that ended well, already has its warning.
bool only_cut_off(const Evidence& evidence) {
  const Ranks& dead = evidence.deaths.all();
  return !evidence.deaths.timed() && dead.size() < evidence.ranks.size() &&
         std::ranges::all_of(evidence.ranks,
                             [&](Rank rank) { return ended_well(rank) || contains(dead, rank); });
}

// Whether the first to die were the cause of the others' wait, and not its victims.
bool died_by_themselves(const Deaths& deaths, const std::optional<Hang>& hang) {
  if (deaths.first().empty() || !hang) return !deaths.first().empty();
  return std::ranges::any_of(deaths.first(), [&](Rank rank) {
    if (hang->waiting.contains(rank)) return false;
    const int64_t absent_ns = deaths.end_ns(rank) - hang->began_ns;
    return absent_ns < std::max(threshold::kLongAbsenceNs, hang_timeout_ns(rank)) ||
           heartbeat_of(rank).life == Life::kExited || deaths.crashed(rank);
  });
}

// NCCL's errors are more often an effect, and so is any error that follows a death or a long wait.
bool is_cause(const Fault& fault, const Deaths& deaths, const std::optional<Hang>& hang) {
  const bool other_died =
      died_by_themselves(deaths, hang) &&
      std::ranges::none_of(deaths.first(), [&](Rank rank) { return contains(fault.others, rank); });
  if (other_died && deaths.timed()) {
    const bool refused = fault.nccl && heartbeat_of(deaths.first()[0]).life == Life::kDead;
    const bool ordinary = deaths.signal_of(deaths.first()[0]) == SIGTERM;
    if (deaths.end_ns(deaths.first()[0]) <
        fault.time_ns + (refused && !ordinary ? threshold::kNcclErrorHeadStartNs : 0))
      return false;
  }
  const bool waited = hang && !hang->diagnosis.ranks.empty() && hang->waiting.contains(fault.rank);
  return !waited || fault.time_ns - hang->began_ns < hang_timeout_ns(fault.rank);
}

std::optional<Diagnosis> find_cause(const Evidence& evidence, const std::optional<Hang>& hang) {
  const Deaths& deaths = evidence.deaths;
  std::optional<Fault> fault = find_fault(evidence.ranks, deaths);
  if (fault && is_cause(*fault, deaths, hang)) {
    add_followers(fault->diagnosis, evidence, {fault->rank}, fault->time_ns);
    if (fault->nccl) mention_untraced(fault->diagnosis, evidence);
    return std::move(fault->diagnosis);
  }
  const bool hung = hang && !died_by_themselves(deaths, hang);
  if (!hung && (deaths.all().empty() || only_cut_off(evidence))) return {};
  std::optional<Diagnosis> cause =
      hung && !hang->diagnosis.ranks.empty() ? std::nullopt : blame_untraced(evidence);
  if (!cause) {
    cause = hung ? hang->diagnosis : explain_deaths(evidence);
    if (hung) mention_caught_oom(*cause, evidence.ranks);
    mention_untraced(*cause, evidence);
  }
  if (hang) cause->hung_ns = hang->diagnosis.hung_ns;
  return cause;
}

// A notebook rests too, so this is no diagnosis.
void warn_if_idle(const Ranks& ranks, std::vector<Warning>& warnings) {
  if (ranks.empty() || std::ranges::any_of(ranks, has_ended)) return;
  const Rank busiest = std::ranges::min(ranks, {}, idle_ns);
  if (idle_ns(busiest) < std::max(threshold::kIdleJobNs, hang_timeout_ns(busiest))) return;
  warnings.push_back({"idle_job", fmt::format("The job still runs, but no rank has launched anything for {}.",
                                              format_ns(idle_ns(busiest)))});
}

RankStatus status_of(Rank rank, const Deaths& deaths, const std::optional<Hang>& hang) {
  const Vitals& vitals = vitals_of(rank);
  if (vitals.heartbeat.life == Life::kUnknown) return {};
  if (contains(deaths.all(), rank)) return {RankState::kDead, false, deaths.manner_of(rank)};
  if (has_ended(rank)) return {RankState::kFinished};
  if (vitals.heartbeat.life == Life::kFrozen) return {RankState::kStalled, false, "stopped by a signal"};
  if (hang) {
    if (const auto wait = hang->waiting.find(rank); wait != hang->waiting.end())
      return {RankState::kWaiting, false, wait->second};
    if (contains(hang->roots, rank)) return {RankState::kStalled, false, "keeps others waiting"};
  }
  if (idle_ns(rank) < std::max(threshold::kUnexplainedStallNs, hang_timeout_ns(rank)))
    return {RankState::kRunning};
  return {RankState::kStalled, false,
          vitals.blocked_in.empty() ? "launches nothing" : "in " + vitals.blocked_in};
}

}  // namespace
}  // namespace postmortem

void diagnose(Report& report) {
  using namespace postmortem;
  bury_those_seen_to_end(report.ranks);
  Ranks ranks;
  for (const RankReport& rank : report.ranks) {
    if (heartbeat_of(&rank).life != Life::kUnknown) ranks.push_back(&rank);
  }
  warn_of_faults_before_clean_exit(ranks, report.warnings);
  const Deaths deaths(ranks);
  const StuckCollectives stuck = std::ranges::all_of(ranks, ended_well)
                                     ? StuckCollectives()
                                     : find_stuck_collectives(ranks, report.world_size);
  const Evidence evidence{ranks, report.world_size, deaths, stuck, find_untraced(report)};
  const std::optional<Hang> hang = find_hang(evidence);
  std::optional<Diagnosis> cause = find_cause(evidence, hang);

  for (RankReport& rank : report.ranks) {
    rank.status = status_of(&rank, deaths, hang);
    rank.status.blamed = cause && std::ranges::binary_search(cause->ranks, rank.rank);
  }
  if (!cause) return warn_if_idle(ranks, report.warnings);
  report.diagnoses.insert(report.diagnoses.begin(), std::move(*cause));
}

}  // namespace fastmon
