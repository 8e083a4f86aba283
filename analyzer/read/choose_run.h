// Picks one run where the paths hold several.
#pragma once

#include <vector>

#include "analyzer/pack/packed_rank.h"
#include "analyzer/read/files/trace_file.h"

namespace fastmon {

// Before reading: keeps the kind of trace written last and, of the shim's, the newest run's last attempt.
// With `newest_expected`, runs in folders of their own go unmentioned.
void keep_newest_files(std::vector<TraceFile>& files, bool newest_expected, std::vector<Notice>& notices);

// After reading, for other profilers' files, which name no run: keeps the newest and its peers.
void keep_newest_recording(std::vector<std::vector<PackedRank>>& files, std::vector<Notice>& notices);

}  // namespace fastmon
