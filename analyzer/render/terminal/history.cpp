#include "analyzer/render/terminal/history.h"

#include <fmt/core.h>

#include "analyzer/render/terminal/sections.h"

namespace fastmon {

void show_wall_time(const Report& report, Screen& screen) {
  if (!report.wall_time) return;
  const WallTime& time = *report.wall_time;
  const auto part = [&](const char* name, double time_s) {
    const double percent = 100 * time_s / time.split.total_s();
    return percent >= 0.5 ? unbroken(fmt::format("{:.0f}% {}", percent, name)) : "";
  };
  const WallSplit& split = time.split;
  const bool has_mfu = time.mfu.value || time.mfu.range;
  screen.paragraph("Whole run:", Style::kBold,
                   fmt::format(" {}{}: {}", has_mfu ? "MFU " + format_utilization(time.mfu) + " over " : "",
                               marked(time.total_s, format_duration),
                               joined({part("start-up", split.startup_s), part("steps", split.steps_s),
                                       part("pauses", split.pauses_s), part("hangs", split.hangs_s),
                                       part("restarts", split.restarts_s)})));
  // The line above has given the reasons that both figures share.
  screen.note(Reasons().of(time.total_s).text());
}

void show_attempts(const Report& report, Screen& screen) {
  if (report.attempts.size() < 2) return;
  std::vector<TableRow> rows;
  for (const Attempt& attempt : report.attempts) {
    const std::string start = format_utc(attempt.start_unix_ns);
    rows.push_back({{std::to_string(attempt.number), start.substr(0, start.find('.')),
                     format_duration(attempt.wall.total_s()), format_grouped(attempt.steps),
                     marked(attempt.step_time_s, format_duration), attempt.end ? attempt.end->title : ""}});
  }
  screen.table({{"Attempt", Column::kLeft},
                {"Began (UTC)", Column::kLeft},
                {"Lasted"},
                {"Steps"},
                {"Step"},
                {"End", Column::kElastic}},
               rows);
}

}  // namespace fastmon
