// Follows stream capture, so that captured launches and the replays of their graph carry one number.
#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>

#include "shim/record/records.h"

namespace fastmon::shim {

class GraphTracker {
 public:
  void apply(const GraphCall& call, int16_t device) {
    const std::pair stream{device, call.stream};
    const uint32_t capture = capturing(device, call.stream);
    switch (call.kind) {
      case GraphCall::kBeginCapture:
        streams_[stream] = call.source != nullptr ? id_of(call.source) : ++last_id_;
        if (call.handle != nullptr) graphs_[call.handle] = streams_[stream];
        break;
      case GraphCall::kRecordEvent:
        events_[call.handle] = capture;
        break;
      case GraphCall::kWaitEvent:
        if (const auto event = events_.find(call.handle); event != events_.end() && event->second != 0) {
          streams_.emplace(stream, event->second);
        }
        break;
      case GraphCall::kEndCapture:
        if (call.handle != nullptr && capture != 0) graphs_[call.handle] = capture;
        std::erase_if(streams_, [&](const auto& entry) { return entry.second == capture; });
        std::erase_if(events_,
                      [&](const auto& entry) { return entry.second == capture || entry.second == 0; });
        break;
      case GraphCall::kDerive: {
        const uint32_t id = id_of(call.source);
        graphs_[call.handle] = id;
        break;
      }
      case GraphCall::kDestroy:
        graphs_.erase(call.handle);
        break;
      case GraphCall::kLaunch:
        break;
    }
  }

  // The graph that work on this stream goes into, or 0 if it runs.
  uint32_t capturing(int16_t device, uint32_t stream) const {
    const auto found = streams_.find({device, stream});
    return found != streams_.end() ? found->second : 0;
  }

  // A graph that was built node by node gets a number that no launch carries.
  uint32_t id_of(const void* graph) {
    uint32_t& id = graphs_[graph];
    if (id == 0) id = ++last_id_;
    return id;
  }

 private:
  std::map<std::pair<int16_t, uint32_t>, uint32_t> streams_;
  std::unordered_map<const void*, uint32_t> events_, graphs_;
  uint32_t last_id_ = 0;
};

}  // namespace fastmon::shim
