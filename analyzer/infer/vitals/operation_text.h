// Operations in a few words, for people.
#pragma once

#include <string>
#include <vector>

#include "analyzer/infer/vitals/vitals.h"
#include "fastmon/kernel_table.h"

namespace fastmon {

// Such as "gemm 768×2048×3072 TN".
std::string label_of(const Gemm& gemm);
std::string label_of(const Convolution& convolution);
std::string label_of(const Attention& attention);

// Such as "all_reduce of 1,024 fp32".
std::string label_of(const CollectiveCall& call);

// Empty for an event that is no operation.
std::string describe_operation(const Event& event, const KernelTable& kernels);

// Counts it as a repeat if it equals the last.
void append_operation(std::vector<RecentOperation>& operations, int64_t time_ns, std::string text);

}  // namespace fastmon
