// Reports on a run again and again, for `top` and `export --follow`.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "analyzer/read/load_run.h"
#include "analyzer/report/report.h"

namespace fastmon {

// Throws std::invalid_argument: what comes through a pipe cannot be read again.
void refuse_pipes(const std::vector<std::string>& paths);

class RunWatch {
 public:
  enum class Reach : uint8_t { kWholeRun, kLatestSteps };

  RunWatch(std::vector<std::string> paths, ReportOptions options, Reach reach)
      : paths_(std::move(paths)), options_(std::move(options)), reach_(reach) {}

  // Throws InputError while there is nothing to read.
  Report refresh();

  // Longer than the interval where need be: the job that is watched shares the machine.
  std::chrono::duration<double> pause(double interval_s) const;

 private:
  struct Settled {
    int64_t bytes, modified_ns;
    FileOutcome outcome;
  };

  FileOutcome read(const TraceFile& file, std::map<std::string, Settled>& still_settled);

  std::vector<std::string> paths_;
  ReportOptions options_;
  Reach reach_;
  std::map<std::string, Settled> settled_;  // Files that no live process writes to, by path.
  double last_cpu_s_ = 0;
};

// Means over the whole run cost more as it grows and change ever less, so they are renewed ever more rarely.
class RunTotals {
 public:
  RunTotals(std::vector<std::string> paths, ReportOptions options)
      : watch_(std::move(paths), std::move(options), RunWatch::Reach::kWholeRun) {}

  // Renewed at once where `latest` shows that a rank has come or gone. Throws as RunWatch::refresh() does.
  const Report& beside(const Report& latest, bool renew);

 private:
  RunWatch watch_;
  std::optional<Report> report_;
  std::vector<std::pair<std::string, bool>> ranks_;  // Each one's trace, and whether it had ended.
  std::chrono::time_point<std::chrono::steady_clock, std::chrono::duration<double>> due_;
};

}  // namespace fastmon
