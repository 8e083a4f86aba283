// The inference library's front door. The analyzer feeds it from files, the shim from its writer thread.
#pragma once

#include <memory>
#include <vector>

#include "analyzer/infer/rank_result.h"
#include "fastmon/events.h"

namespace fastmon {

class Inference final : public EventSink {
 public:
  Inference();
  ~Inference() override;

  void begin(const ProcessInfo& process) override;
  void add(Event&& event) override;

  // False once no rank has a use for Operands events.
  bool wants_operands() const;

  // Ends the stream. One result for each device that did work, in each process.
  std::vector<RankResult> finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fastmon
