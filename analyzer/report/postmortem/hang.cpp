#include "analyzer/report/postmortem/hang.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyzer/infer/vitals/operation_text.h"
#include "fastmon/thresholds.h"

namespace fastmon::postmortem {
namespace {

constexpr size_t kMostShown = 3;

void add_facts(Diagnosis& diagnosis, const Rendezvous& rendezvous) {
  if (const std::optional<CollectiveCall>& call = rendezvous.call) {
    diagnosis.facts.emplace_back("collective", std::string(name_of(call->kind)));
    diagnosis.facts.emplace_back("count", call->count);
    diagnosis.facts.emplace_back("type", std::string(name_of(call->type)));
  }
  diagnosis.facts.emplace_back("number", rendezvous.number);
  diagnosis.facts.emplace_back("communicator", format_hash(rendezvous.hash));
  diagnosis.facts.emplace_back("communicator_size", int64_t{rendezvous.size});
}

std::string name_absent(const Standoff& standoff) {
  if (standoff.strangers == 0) return name_ranks(standoff.absent);
  const auto absent = standoff.strangers + std::ssize(standoff.absent);
  return absent == 1 ? "a member that has never used it"
                     : fmt::format("{} members that have not used it", absent);
}

std::string describe(const Standoff& standoff, int world_size) {
  return fmt::format("{} enqueued {} on {}; {} did not.", capitalized(name_ranks(standoff.waiting)),
                     name_call(standoff), name_communicator(standoff, world_size), name_absent(standoff));
}

void add_waiters(Hang& hang, const std::vector<const Standoff*>& standoffs) {
  for (const Standoff* standoff : standoffs) {
    const std::string detail = fmt::format("in {}, for {}", name_call(*standoff), name_absent(*standoff));
    for (const Rank rank : standoff->waiting) hang.waiting.try_emplace(rank, detail);
  }
}

// Nothing names a member before its first use of a communicator, but it must be one of those that do not
// wait.
Ranks find_roots(const Hang& hang, const Standoff& standoff, const Ranks& ranks) {
  Ranks roots;
  std::ranges::copy_if(standoff.strangers > 0 ? ranks : standoff.absent, std::back_inserter(roots),
                       [&](Rank rank) { return !hang.waiting.contains(rank); });
  const bool certain =
      standoff.strangers == 0 || std::ssize(roots) <= standoff.strangers + std::ssize(standoff.absent);
  return certain ? roots : Ranks();
}

// The first use of a group makes its communicator, where one member waits for another.
void excuse_the_joining(Hang& hang) {
  const auto joins = [](Rank rank) { return is_joining(rank, patience_ns(rank)); };
  if (std::ranges::all_of(hang.roots, joins)) return;
  for (const Rank rank : hang.roots) {
    if (joins(rank)) hang.waiting.emplace(rank, "in " + vitals_of(rank).blocked_in);
  }
  std::erase_if(hang.roots, joins);
}

void add_chain(Diagnosis& diagnosis, const std::vector<const Standoff*>& standoffs, int world_size) {
  for (size_t i = 0; i < std::min(standoffs.size(), kMostShown); ++i)
    diagnosis.evidence.push_back(describe(*standoffs[i], world_size));
  if (standoffs.size() > kMostShown)
    diagnosis.evidence.push_back(
        fmt::format("{} more waits follow from these.", standoffs.size() - kMostShown));
  add_facts(diagnosis, *standoffs[0]);
  diagnosis.facts.emplace_back("enqueued_by", numbers_of(standoffs[0]->waiting));
  diagnosis.facts.emplace_back("absent", numbers_of(standoffs[0]->absent));
}

// No rank is free. One that stands alone against the others has most likely taken the wrong turn.
Diagnosis deadlock(const std::vector<const Standoff*>& standoffs) {
  const Standoff& first = *standoffs[0];
  if (first.strangers > 0)
    return blame(DiagnosisKind::kHung,
                 fmt::format("Hung: {} waits for {}", name_call(first), name_absent(first)), {});
  Ranks blamed = first.absent;
  if (first.absent.size() >= first.waiting.size()) {
    for (const Standoff* standoff : standoffs)
      blamed.insert(blamed.end(), standoff->absent.begin(), standoff->absent.end());
    sort_unique(blamed);
  }
  return blame(DiagnosisKind::kHung, "Hung: ranks wait for each other in different collectives", blamed);
}

std::optional<Hang> find_absence(const Evidence& evidence) {
  std::vector<const Standoff*> standoffs;
  for (const Standoff& standoff : evidence.standoffs.all) {
    if (standoff.lasting) standoffs.push_back(&standoff);
  }
  if (standoffs.empty()) return {};
  Hang hang;
  add_waiters(hang, standoffs);
  std::ranges::stable_partition(standoffs, [](const Standoff* standoff) { return standoff->strangers == 0; });
  bool strangers_sought = false;
  const auto rooted =
      std::stable_partition(standoffs.begin(), standoffs.end(), [&](const Standoff* standoff) {
        if (standoff->strangers > 0 && std::exchange(strangers_sought, true)) return false;
        const Ranks roots = find_roots(hang, *standoff, evidence.ranks);
        hang.roots.insert(hang.roots.end(), roots.begin(), roots.end());
        return !roots.empty();
      });
  sort_unique(hang.roots);
  excuse_the_joining(hang);

  if (rooted == standoffs.begin()) {
    std::ranges::stable_sort(standoffs, std::greater{}, [](const Standoff* standoff) {
      return std::pair(standoff->strangers > 0, std::ssize(standoff->waiting) - std::ssize(standoff->absent));
    });
    hang.diagnosis = deadlock(standoffs);
  } else {
    // The ranks' files are read at different moments, so steps order the waits better than their lengths.
    std::ranges::stable_sort(standoffs.begin(), rooted, {}, [](const Standoff* one) { return one->at.step; });
    const Standoff& first = *standoffs[0];
    const std::string kind = first.call ? std::string(name_of(first.call->kind)) : "collective";
    hang.diagnosis =
        blame(DiagnosisKind::kHung,
              fmt::format("Hung: {} never joined the {} that {} wait{} in", name_ranks(hang.roots), kind,
                          name_ranks(first.waiting), first.waiting.size() == 1 ? "s" : ""),
              hang.roots);
  }
  add_chain(hang.diagnosis, standoffs, evidence.world_size);
  if (!hang.roots.empty()) {
    describe_absence(hang.diagnosis, hang.roots[0], evidence.deaths);
  } else if (!standoffs[0]->absent.empty()) {
    add_last_operations(hang.diagnosis, standoffs[0]->absent[0]);
  }
  set_wait(hang, evidence, standoffs[0]->earliest, standoffs[0]->at);
  return hang;
}

std::string describe(const Disagreement::Party& party, bool name_root) {
  const RankReport& first = *party.ranks[0];
  const std::string place =
      party.ranks.size() == 1 ? fmt::format(" ({}, {})", first.result.process.host, first.result.device.uuid)
                              : "";
  return fmt::format("{}{} enqueued {}{}.", capitalized(name_ranks(party.ranks)), place, label_of(party.call),
                     name_root ? fmt::format(" with root {}", party.call.peer) : "");
}

Hang explain(const Disagreement& disagreement, const Evidence& evidence) {
  const std::vector<Disagreement::Party>& parties = disagreement.parties;
  const CollectiveCall &one = parties.front().call, &other = parties.back().call;
  const bool transfer = one.kind == CollectiveKind::kSend || one.kind == CollectiveKind::kReceive;
  const std::string what = !transfer && one.kind != other.kind   ? "kind"
                           : !transfer && one.peer != other.peer ? "root"
                                                                 : "size";
  const size_t most = parties.back().ranks.size();
  const bool has_majority = parties[parties.size() - 2].ranks.size() < most;

  Hang hang;
  Ranks blamed;
  for (const Disagreement::Party& party : parties) {
    if (!has_majority || party.ranks.size() < most)
      blamed.insert(blamed.end(), party.ranks.begin(), party.ranks.end());
    const std::string detail = fmt::format("in {}, on whose {} ranks disagree", label_of(party.call), what);
    for (const Rank rank : party.ranks) hang.waiting.emplace(rank, detail);
  }
  sort_unique(blamed);
  Diagnosis& diagnosis = hang.diagnosis =
      blame(DiagnosisKind::kHung,
            has_majority ? fmt::format("Hung: {} disagree{} with the others on a collective's {}",
                                       name_ranks(blamed), blamed.size() == 1 ? "s" : "", what)
                         : fmt::format("Hung: {} disagree on a collective's {}", name_ranks(blamed), what),
            blamed);
  diagnosis.evidence.push_back(fmt::format("The mismatch is in number {} on {}.", disagreement.number,
                                           name_communicator(disagreement, evidence.world_size)));
  for (size_t i = 0; i < parties.size(); ++i) {
    if (i + 1 < kMostShown || i + 1 == parties.size())
      diagnosis.evidence.push_back(describe(parties[i], what == "root"));
  }
  add_facts(diagnosis, disagreement);
  diagnosis.facts.emplace_back("mismatch", what);
  set_wait(hang, evidence, disagreement.earliest, disagreement.at);
  return hang;
}

}  // namespace

void describe_absence(Diagnosis& diagnosis, Rank rank, const Deaths& deaths) {
  const Vitals& vitals = vitals_of(rank);
  const bool idle = idle_ns(rank) >= threshold::kIdleRankNs;
  std::string doing =
      idle ? "then made no CUDA call for " + format_ns(idle_ns(rank)) : "kept launching other work";
  if (idle && !vitals.blocked_in.empty())
    doing = fmt::format("then waited in {} for {}", vitals.blocked_in, format_ns(idle_ns(rank)));
  if (vitals.heartbeat.period_ns == 0) doing = "its .tail file, which would tell more, is missing or damaged";
  if (vitals.heartbeat.life == Life::kFrozen) doing = "has since been stopped, as by SIGSTOP or a debugger";
  if (vitals.heartbeat.life == Life::kExited || (has_ended(rank) && !contains(deaths.all(), rank)))
    doing = "then " + deaths.manner_of(rank);
  const std::string worked =
      vitals.operations.empty()
          ? "set up its GPU without launching anything"
          : fmt::format("last worked{} at {}",
                        vitals.last.step >= 0 ? fmt::format(" in step {}", vitals.last.step + 1) : "",
                        format_utc(unix_ns_of(rank, vitals.last.time_ns)));
  diagnosis.evidence.push_back(fmt::format("Rank {} {}, and {}.", rank->rank, worked, doing));
  add_last_operations(diagnosis, rank);
}

void set_wait(Hang& hang, const Evidence& evidence, Rank waiter, const RunPosition& at) {
  Diagnosis& diagnosis = hang.diagnosis;
  set_moment(diagnosis, waiter, at);
  hang.began_ns = evidence.deaths.common_ns(waiter, at.time_ns);
  const int64_t hung_ns = std::max<int64_t>(beat_of(waiter).seen_ns - at.time_ns, 0);
  diagnosis.hung_ns = hung_ns;
  diagnosis.facts.emplace_back("ongoing", !has_ended(waiter));
  if (!has_ended(waiter)) {
    diagnosis.evidence.push_back(
        fmt::format("The job still runs, and has waited for {} so far.", format_ns(hung_ns)));
    return;
  }
  if (beat_of(waiter).period_ns == 0 && beat_of(waiter).life == Life::kDead) return;
  const Ranks& first = evidence.deaths.first();
  const Rank ender = first.empty() ? waiter : first[0];
  const std::string end =
      first.empty() ? "all ranks stopped"
                    : fmt::format("rank {} {}{}", ender->rank,
                                  vitals_of(ender).aborted_ns ? "aborted its communicator and " : "",
                                  evidence.deaths.manner_of(ender));
  diagnosis.evidence.push_back(fmt::format("After {} of waiting, {}.", format_ns(hung_ns), end));
}

std::optional<Hang> find_hang(const Evidence& evidence) {
  const std::optional<Disagreement>& disagreement = evidence.standoffs.disagreement;
  if (disagreement && (disagreement->lasting || !evidence.deaths.all().empty()))
    return explain(*disagreement, evidence);
  std::optional<Hang> hang = find_absence(evidence);
  return hang ? hang : find_stall(evidence);
}

}  // namespace fastmon::postmortem
