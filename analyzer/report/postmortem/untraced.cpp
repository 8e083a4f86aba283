#include "analyzer/report/postmortem/untraced.h"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "analyzer/infer/figures/units.h"
#include "analyzer/report/postmortem/killed.h"
#include "fastmon/thresholds.h"

namespace fastmon::postmortem {
namespace {

struct WitnessedFailure {
  Rank witness;
  WitnessedEnd end;
  int64_t time_ns;  // On the hosts' common clock.
};

// `lead_ns`: how long before the first traced rank it ended.
bool brought_job_down(int32_t status, int64_t lead_ns) {
  if (status <= 0 || lead_ns > threshold::kFailureToShutdownNs) return false;
  if (WIFSIGNALED(status) && stops_whole_jobs(WTERMSIG(status))) return false;
  return lead_ns >= (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL ? threshold::kKillSweepNs
                                                                        : -threshold::kKillSweepNs);
}

std::optional<WitnessedFailure> first_untraced_failure(const Evidence& evidence) {
  const Deaths& deaths = evidence.deaths;
  std::set<std::pair<std::string_view, int64_t>> traced;
  for (const Rank rank : evidence.ranks) traced.emplace(heartbeat_of(rank).machine, heartbeat_of(rank).pid);
  int64_t first_end_ns = INT64_MAX;
  for (const Rank rank : deaths.all()) first_end_ns = std::min(first_end_ns, deaths.end_ns(rank));

  std::optional<WitnessedFailure> first;
  for (const Rank rank : evidence.ranks) {
    for (const WitnessedEnd& end : heartbeat_of(rank).witnessed) {
      const int64_t time_ns = deaths.common_ns(rank, end.time_ns);
      if (traced.contains({heartbeat_of(rank).machine, end.pid}) || (first && first->time_ns <= time_ns))
        continue;
      if (brought_job_down(end.wait_status, first_end_ns - time_ns)) first = {rank, end, time_ns};
    }
  }
  return first;
}

}  // namespace

std::vector<int> find_untraced(const Report& report) {
  constexpr size_t kMostListed = 1 << 16;
  std::vector<int> untraced;
  for (int rank = 0; rank < report.world_size && untraced.size() < kMostListed; ++rank) {
    if (!std::ranges::binary_search(report.ranks, rank, {}, &RankReport::rank)) untraced.push_back(rank);
  }
  return untraced;
}

std::optional<Diagnosis> blame_untraced(const Evidence& evidence) {
  if (evidence.untraced.empty() || evidence.deaths.all().empty()) return {};
  const std::optional<WitnessedFailure> seen = first_untraced_failure(evidence);
  if (!seen) return {};
  const int32_t status = seen->end.wait_status;
  const bool killed = WIFSIGNALED(status), named = evidence.untraced.size() == 1;
  Diagnosis diagnosis{.kind = killed ? DiagnosisKind::kKilled : DiagnosisKind::kExited,
                      .title = fmt::format("{}: {}{} died first; it {}", killed ? "Killed" : "Exited",
                                           named ? "" : "one of ", format_ranks(evidence.untraced),
                                           killed ? "was killed by " + signal_name(WTERMSIG(status))
                                                  : fmt::format("exited with code {}", WEXITSTATUS(status))),
                      .ranks = named ? evidence.untraced : std::vector<int>(),
                      .host = seen->witness->result.process.host,
                      .unix_ns = unix_ns_of(seen->witness, seen->end.time_ns)};
  diagnosis.evidence.push_back(fmt::format(
      "It has no trace here, as when it never used its GPU, but rank {} saw its process, {}, end. "
      "Look in its log.",
      seen->witness->rank, seen->end.pid));
  diagnosis.facts = {killed ? DiagnosisFact{"signal", signal_name(WTERMSIG(status))}
                            : DiagnosisFact{"exit_code", int64_t{WEXITSTATUS(status)}},
                     {"untraced", evidence.untraced}};
  add_followers(diagnosis, evidence, {}, seen->time_ns);
  return diagnosis;
}

void mention_untraced(Diagnosis& diagnosis, const Evidence& evidence) {
  if (evidence.untraced.empty()) return;
  diagnosis.evidence.push_back(fmt::format(
      "There is no trace of {}, where the cause may lie. A rank that never used its GPU leaves none.",
      format_ranks(evidence.untraced)));
  diagnosis.facts.emplace_back("untraced", evidence.untraced);
}

}  // namespace fastmon::postmortem
