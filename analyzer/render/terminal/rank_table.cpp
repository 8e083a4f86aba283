// The ranks, like ones in one row, so that any number of them fits.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <sstream>

#include "analyzer/render/terminal/sections.h"

namespace fastmon {
namespace {

using RankGroup = std::vector<const RankReport*>;

double share_of(const RankReport& rank, double TimeSplit::*part) {
  const std::optional<TimeSplit>& time = rank.performance.time;
  return time ? *time.*part / time->total_s() : 0;
}

template <typename Number>
bool close(const Figure<Number>& a, const Figure<Number>& b, double tolerance) {
  if (!a.value || !b.value) return a.value == b.value;
  return std::abs(static_cast<double>(*a.value - *b.value)) <= tolerance * static_cast<double>(*a.value);
}

bool alike(const RankReport& a, const RankReport& b) {
  constexpr double kTolerance = 0.05;
  const auto same_share = [&](double TimeSplit::*part) {
    return std::abs(share_of(a, part) - share_of(b, part)) <= kTolerance;
  };
  const auto stage = [](const RankReport& rank) { return rank.place ? rank.place->stage : 0; };
  return a.result.device.name == b.result.device.name && stage(a) == stage(b) &&
         close(a.result.tensors.model.local, b.result.tensors.model.local, 0.01) &&
         close(peak_of(a), peak_of(b), kTolerance) &&
         close(a.performance.step_time_s, b.performance.step_time_s, kTolerance) &&
         close<double>(a.performance.throughput.mfu, b.performance.throughput.mfu, kTolerance) &&
         same_share(&TimeSplit::compute_s) && same_share(&TimeSplit::idle_s);
}

// Past kMostGroups the rest share the last group, which keeps the time linear.
std::vector<RankGroup> groups_of(const std::vector<RankReport>& ranks, const std::set<int>& stragglers) {
  constexpr size_t kMostGroups = 64;
  std::vector<RankGroup> groups;
  for (const RankReport& rank : ranks) {
    auto group = std::ranges::find_if(groups, [&](const RankGroup& members) {
      return stragglers.contains(members[0]->rank) == stragglers.contains(rank.rank) &&
             alike(*members[0], rank);
    });
    if (group == groups.end() && groups.size() < kMostGroups) group = groups.emplace(group);
    (group == groups.end() ? groups.back() : *group).push_back(&rank);
  }
  return groups;
}

// The largest group stands for the job. After it, stragglers and then the rarest say the most.
void keep_most_telling(std::vector<RankGroup>& groups, const std::set<int>& stragglers, size_t most_rows) {
  if (groups.size() <= most_rows) return;
  std::swap(groups.front(), *std::ranges::max_element(groups, {}, &RankGroup::size));
  std::ranges::stable_sort(groups.begin() + 1, groups.end(), {}, [&](const RankGroup& group) {
    return std::pair(!stragglers.contains(group[0]->rank), group.size());
  });
  groups.resize(most_rows);
  std::ranges::sort(groups, {}, [](const RankGroup& group) { return group[0]->rank; });
}

std::string numbers_of(const RankGroup& group) {
  constexpr size_t kWidest = 11;
  std::vector<int> numbers;
  for (const RankReport* rank : group) numbers.push_back(rank->rank);
  std::string text = format_ranges(numbers);
  std::erase(text, ' ');
  return text.size() <= kWidest ? text : fmt::format("{} ranks", numbers.size());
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
  std::vector<RankGroup> groups;
  if (report.ranks.size() <= most_rows) {
    for (const RankReport& rank : report.ranks) groups.push_back({&rank});
  } else {
    groups = groups_of(report.ranks, stragglers);
    keep_most_telling(groups, stragglers, most_rows);
  }
  std::vector<TableRow> rows;
  size_t hidden = report.ranks.size();
  for (const RankGroup& group : groups) {
    rows.push_back(row_of(group, stragglers.contains(group[0]->rank)));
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
  const bool explained =
      std::ranges::find(report.findings, "straggler", &Finding::code) != report.findings.end();
  if (!stragglers.empty() && !explained) screen.note("! a straggler: slower than its peers, step after step");
  if (hidden > 0) screen.note(fmt::format("and {} more that differ; --details lists them", hidden));
}

}  // namespace fastmon
