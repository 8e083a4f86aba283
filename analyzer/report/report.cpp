#include "analyzer/report/report.h"

#include <array>

namespace fastmon {

std::string_view name_of(CollectiveKind kind) {
  constexpr std::array kNames = {"unknown",   "all_reduce", "all_gather", "reduce_scatter",
                                 "broadcast", "reduce",     "all_to_all", "gather",
                                 "scatter",   "send",       "receive"};
  return kNames[static_cast<size_t>(kind)];
}

std::string_view name_of(StragglerCause cause) {
  constexpr std::array kNames = {"slow_kernels", "more_work", "input", "slow_host"};
  return kNames[static_cast<size_t>(cause)];
}

std::string_view name_of(WeightRole role) {
  constexpr std::array kNames = {"other", "matrix", "filter", "embedding", "head", "embedding_and_head"};
  return kNames[static_cast<size_t>(role)];
}

int64_t elements_of(const WeightGroup& group) {
  int64_t elements = 0;
  for (const WeightShape& weight : group.weights) elements += weight.elements();
  return elements;
}

StepTensors tensors_of_step(const RankFacts& result, size_t step) {
  return step < result.tensors.steps.size() ? result.tensors.steps[step] : StepTensors{};
}

}  // namespace fastmon
