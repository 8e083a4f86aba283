// NULLGPU_ALONE: a rank whose peers do not run. They arrive when it does, and contribute what it does.
//
// Small sends and broadcasts are kept in the folder, so that a rank that runs later with the same unique id
// receives them. Pipelines tell the next stage their shapes that way.
#pragma once

#include <map>
#include <string>

#include "nullgpu/nccl/fabric.h"

namespace nullgpu {

class SimulatedFabric final : public Fabric {
 public:
  using Fabric::Fabric;

  void join() override {}
  std::vector<Message> all_gather(Message message) override;
  int64_t run_collective(const Operation& operation, int64_t arrival_ns) override;
  int64_t run_transfers(const std::vector<Operation>& operations, int64_t arrival_ns) override;
  void abort() override {}

 private:
  void gather(const Operation& operation) const;
  void reduce_copies(const Operation& operation) const;

  // `to` is a rank, or the communicator's size for a broadcast.
  std::string file_of(int from, int to, size_t bytes) const;
  void keep(const Operation& operation, int to);
  bool replay(const Operation& operation, int to);

  std::map<std::string, int64_t> messages_;  // Written to or read from each file.
};

}  // namespace nullgpu
