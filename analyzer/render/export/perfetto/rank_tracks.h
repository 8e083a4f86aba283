// One rank as a process with its steps, collectives, streams and memory.
#pragma once

#include "analyzer/render/export/perfetto/raw_rank.h"
#include "analyzer/render/export/perfetto/track_writer.h"
#include "analyzer/report/report.h"

namespace fastmon {

struct MissingKernels {
  int64_t steps = 0;
  bool thinned = false;  // Some of those were timed, and kept only as summaries.
};

MissingKernels write_rank(TrackWriter& writer, const Report& report, const RankReport& rank, RawRank raw,
                          int64_t shift_ns);

}  // namespace fastmon
