// The table of ranks. Similar ranks share a row, so that any number of them fits.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <sstream>

#include "analyzer/render/terminal/rank_groups.h"
#include "analyzer/render/terminal/sections.h"

namespace fastmon {
namespace {

std::vector<int> ranks_of(const RankGroup& group) {
  std::vector<int> numbers;
  for (const RankReport* rank : group) numbers.push_back(rank->rank);
  return numbers;
}

// Empty where they do not fit the column.
std::string short_numbers_of(const RankGroup& group) {
  constexpr size_t kWidest = 11;
  std::string text = format_ranges(ranks_of(group));
  std::erase(text, ' ');
  return text.size() <= kWidest ? text : "";
}

std::string numbers_of(const RankGroup& group) {
  const std::string numbers = short_numbers_of(group);
  return numbers.empty() ? fmt::format("{} ranks", group.size()) : numbers;
}

// "4096-4103 on node512", for the few that differ in a job too large to know by heart.
std::string outliers_of(const std::vector<RankGroup>& groups, const Report& report) {
  constexpr size_t kMostRanges = 6;
  std::vector<std::string> named;
  for (const RankGroup& group : groups) {
    if (group.size() * 10 > report.ranks.size()) continue;
    const std::string& host = group[0]->result.process.host;
    const auto there = [&](const RankReport& rank) { return rank.result.process.host == host; };
    const bool one_host = std::ranges::all_of(group, [&](const RankReport* rank) { return there(*rank); });
    const bool tells = one_host && !std::ranges::all_of(report.ranks, there);
    if (!tells && !short_numbers_of(group).empty()) continue;
    named.push_back(format_ranges(ranks_of(group), kMostRanges) + (tells ? " on " + host : ""));
  }
  return joined(named, "; ");
}

// The coordinates that all of the group share: "dp1 tp0" from "dp 1 tp 0".
std::string place_of(const RankGroup& group) {
  const auto name = [](const RankReport* rank) { return rank->place ? rank->place->name + " " : ""; };
  std::vector<std::string> shared;
  std::istringstream words(name(group[0]));
  for (std::string axis, index; words >> axis >> index;) {
    const std::string coordinate = fmt::format("{} {} ", axis, index);
    if (std::ranges::all_of(group, [&](const RankReport* rank) {
          return name(rank).find(coordinate) != std::string::npos;
        })) {
      shared.push_back(axis + index);
    }
  }
  return joined(shared, " ");
}

// "618M 1/2"
std::string holding_of(const RankReport& rank) {
  return joined(
      {marked(rank.result.tensors.model.local, format_count),
       rank.sharding_ratio ? fmt::format("1/{:g}", std::round(*rank.sharding_ratio * 10) / 10) : ""},
      " ");
}

// A group shows its median rank by compute time, and its highest peak of memory.
TableRow row_of(RankGroup group, bool straggler) {
  const std::string numbers = numbers_of(group);
  const RankReport* fullest =
      *std::ranges::max_element(group, {}, [](const RankReport* rank) { return peak_of(*rank).value; });
  std::ranges::stable_sort(group, {},
                           [](const RankReport* rank) { return share_of(*rank, &TimeSplit::compute_s); });
  const RankReport& rank = *group[group.size() / 2];
  const Performance& performance = rank.performance;
  const Utilization& mfu = performance.throughput.mfu;
  const auto share = [&](double TimeSplit::*part) {
    return performance.time ? fmt::format("{:.0f}%", 100 * share_of(rank, part)) : "";
  };
  return {{numbers + (straggler ? " !" : ""), place_of(group), holding_of(rank),
           marked(peak_of(*fullest), format_bytes), marked(performance.step_time_s, format_duration),
           utilization_text(mfu), share(&TimeSplit::compute_s), share(&TimeSplit::exposed_communication_s),
           share_of(rank, &TimeSplit::copy_s) >= 0.005 ? share(&TimeSplit::copy_s) : "",
           share(&TimeSplit::idle_s)},
          straggler ? Style::kWarning : Style::kPlain};
}

}  // namespace

std::string hardware_of(const Report& report) {
  std::map<std::string, int> cards;
  std::set<std::string_view> hosts;
  for (const RankReport& rank : report.ranks) {
    ++cards[rank.result.device.name.empty() ? "unnamed GPU" : rank.result.device.name];
    hosts.insert(rank.result.process.host);
  }
  std::vector<std::string> parts;
  parts.reserve(cards.size());
  for (const auto& [name, count] : cards) parts.push_back(fmt::format("{} × {}", count, name));
  const bool lone = report.ranks.size() == 1 && report.world_size > 1;
  return joined({joined(parts) + (hosts.size() > 1 ? fmt::format(" on {} hosts", hosts.size()) : ""),
                 lone ? fmt::format("rank {} of {}", report.ranks[0].rank, report.world_size) : "",
                 report.model.parallelism.name});
}

std::set<int> straggling_ranks(const Report& report) {
  std::set<int> ranks;
  for (const Straggler& straggler : report.stragglers.value_or(std::vector<Straggler>{}))
    ranks.insert(straggler.rank);
  return ranks;
}

void show_ranks(const Report& report, size_t most_rows, Screen& screen) {
  screen.paragraph("GPUs:", Style::kBold, " " + hardware_of(report));
  // A single rank's row would repeat the lines above and the waterfall below.
  if (report.ranks.size() == 1) return;

  const std::set<int> stragglers = straggling_ranks(report);
  std::set<int> marked = stragglers;
  for (const Diagnosis& diagnosis : report.diagnoses) {
    if (diagnosis.kind != DiagnosisKind::kRestarted)
      marked.insert(diagnosis.ranks.begin(), diagnosis.ranks.end());
  }
  const std::vector<RankGroup> groups = group_ranks(report.ranks, marked, most_rows);
  std::vector<TableRow> rows;
  size_t hidden = report.ranks.size();
  for (const RankGroup& group : groups) {
    const auto lags = [&](const RankReport* rank) { return stragglers.contains(rank->rank); };
    rows.push_back(row_of(group, std::ranges::all_of(group, lags)));
    hidden -= group.size();
  }
  screen.table({{"Rank", Column::kLeft},
                {"Place", Column::kElastic},
                {"Params"},
                {"Memory"},
                {"Step"},
                {"MFU"},
                {"Compute"},
                {"Comm"},
                {"Copy"},
                {"Idle"}},
               rows);
  if (const std::string outliers = groups.size() < report.ranks.size() ? outliers_of(groups, report) : "";
      !outliers.empty())
    screen.note("Outliers: " + outliers);
  const bool explained =
      std::ranges::find(report.findings, "straggler", &Finding::code) != report.findings.end();
  if (!stragglers.empty() && !explained) screen.note("! a straggler: slower than its peers, step after step");
  if (hidden > 0) screen.note(fmt::format("and {} more that differ; --details lists them", hidden));
}

}  // namespace fastmon
