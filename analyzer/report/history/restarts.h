// Says that a job was restarted, and why each attempt ended.
#pragma once

#include <span>

#include "analyzer/report/history/history.h"

namespace fastmon {

// Takes two attempts or more, oldest first.
Diagnosis diagnose_restarts(std::span<const Attempt> attempts, const WallSplit& wall);

}  // namespace fastmon
