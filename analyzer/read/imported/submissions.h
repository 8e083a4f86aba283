// Joins a recording's GPU records to the calls that launched them, and those to the ops around them.
#pragma once

#include <cstdint>
#include <vector>

#include "analyzer/read/imported/recording.h"

namespace fastmon {

inline constexpr uint32_t kNoSpan = UINT32_MAX;

// One launch with its GPU records: none if they were lost, several for a graph.
struct Submission {
  int64_t time_ns = 0;
  uint32_t first_record = 0, records = 0;
  uint32_t thread = 0, external = 0;
  uint32_t work = kNoSpan, collective = kNoSpan;  // Indices of spans.
  bool call_seen = true, graph = false;
};

struct Submissions {
  std::vector<Submission> list;  // In order of time.
  std::vector<bool> superseded;  // By span: another, inside or around it, stands for the same work.
};

// Sorts the recording's spans and GPU records, and uses up its calls.
Submissions join_submissions(Recording& recording);

inline bool is_work(const Op& op) {
  return std::holds_alternative<Gemm>(op) || std::holds_alternative<ConvolutionOp>(op) ||
         std::holds_alternative<Attention>(op);
}

}  // namespace fastmon
