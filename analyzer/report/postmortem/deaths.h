// Which ranks came to a bad end, and which of them were first.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "analyzer/report/postmortem/rank_queries.h"

namespace fastmon::postmortem {

class Deaths {
 public:
  explicit Deaths(const Ranks& ranks);

  const Ranks& all() const { return all_; }

  // Empty where all stopped together, or where the traces cannot tell.
  const Ranks& first() const { return first_; }

  // Whether every dead rank has the heartbeats that are needed to order the deaths.
  bool timed() const { return timed_; }

  // On one clock for all hosts.
  int64_t common_ns(Rank rank, int64_t time_ns) const;
  int64_t end_ns(Rank rank) const { return common_ns(rank, heartbeat_of(rank).time_ns); }
  bool clocks_differ() const { return clocks_differ_; }

  std::optional<int> signal_of(Rank rank) const;

  // Whether it ended by a fault such as SIGSEGV, or through _exit. No launcher, watchdog or user ends a hung
  // rank in those ways.
  bool crashed(Rank rank) const;

  // "was killed by SIGSEGV", "exited with code 1", "died".
  std::string manner_of(Rank rank) const;

 private:
  using ProcessKey = std::pair<std::string, int64_t>;

  static ProcessKey key_of(Rank rank) { return {heartbeat_of(rank).machine, heartbeat_of(rank).pid}; }

  std::optional<int32_t> status_of(Rank rank) const;
  bool ended_badly(Rank rank, bool some_left_with_0) const;
  void align_clocks(const Ranks& ranks);
  Ranks earliest_group(bool aligned) const;
  Ranks seen_to_go_first(const Ranks& group) const;
  Ranks gone_before_remote_errors(const Ranks& group) const;
  Ranks find_first(const Ranks& ranks) const;

  std::map<ProcessKey, int32_t> witnessed_;    // Wait statuses.
  std::map<std::string, int64_t> offsets_ns_;  // By host.
  Ranks all_, first_;
  bool timed_ = true, clocks_differ_ = false;
};

std::string signal_name(int signal);

// What a scheduler, a launcher or a terminal sends to every rank.
bool stops_whole_jobs(std::optional<int> signal);

}  // namespace fastmon::postmortem
