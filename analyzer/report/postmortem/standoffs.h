// Matches the ranks' collectives by their numbers on each communicator, which needs no GPU time.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzer/report/postmortem/casework.h"

namespace fastmon::postmortem {

// One collective, or one transfer between two ranks.
struct Rendezvous {
  uint64_t hash = 0;
  int32_t size = 0;
  Ranks members;       // Those of the communicator that are known.
  int64_t number = 0;  // Counted from 1.

  // As the rank that enqueued it first did so.
  Rank earliest = nullptr;
  RunPosition at;
  std::optional<CollectiveCall> call;  // Absent if that rank has run too far ahead to remember it.
  int64_t waited_ns = 0;
  bool lasting = false;  // For longer than a healthy job waits.
};

// Some members have enqueued it, and others have not.
struct Standoff : Rendezvous {
  Ranks waiting, absent;
  int32_t strangers = 0;  // Members that have never used the communicator, so that nothing names them.
};

// Members have enqueued different things.
struct Disagreement : Rendezvous {
  struct Party {
    CollectiveCall call;
    Ranks ranks;
  };

  std::vector<Party> parties;  // The smallest first.
};

struct Standoffs {
  std::vector<Standoff> all;                 // The longest first.
  std::optional<Disagreement> disagreement;  // The earliest that has not finished.
};

Standoffs find_standoffs(const Ranks& ranks, int world_size);

// "all_reduce of 1,024 fp32 (number 41)", "the communicator of ranks 0-3 (1a2b…)".
std::string name_call(const Rendezvous& rendezvous);
std::string name_communicator(const Rendezvous& rendezvous, int world_size);

}  // namespace fastmon::postmortem
