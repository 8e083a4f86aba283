// Follows values through a step's kernels and collectives, and notes what happens to the lasting tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "analyzer/infer/tensors/weights/evidence.h"
#include "analyzer/infer/tensors/weights/exchanges.h"
#include "analyzer/infer/tensors/weights/operation.h"
#include "analyzer/infer/tensors/weights/weight_copies.h"

namespace fastmon {

class Dataflow {
 public:
  Dataflow(const KernelTable& kernels, LiveAllocations& live, Exchanges& exchanges)
      : kernels_(kernels), live_(live), exchanges_(exchanges) {}

  // Allocations with lower serials are the lasting ones, unless the step frees them.
  void begin_step(uint64_t first_serial);
  void add(const Event& event, uint64_t next_serial);
  void end_step() { pass_on(); }

  void allocated(Allocation& allocation);
  void freed(const Allocation& allocation);

  const Evidence& evidence() const { return evidence_; }

  // The communicators, as Exchange::bit, that summed the gradients behind the allocation's values.
  uint64_t reduced_over(const Allocation& allocation) const;

 private:
  // What is known of the values in an allocation.
  struct Value {
    std::vector<uint32_t> models;  // Whose weights they have passed through.
    std::vector<UseId> matrices;   // The nearest upstream.
    std::vector<UseId> terms;      // The matmuls of which they are an elementwise mix.
    int64_t term_elements = 0;
    uint32_t dispatched_over = 0;
    uint64_t reduced_over = 0;
  };

  bool lasts(const Touch& touch) const;
  SliceId slice_at(const Touch& touch, bool create);
  Origin origin_of(const Touch& touch);
  Value value_of(const Touch& touch) const;
  void mix(Value& into, const Value& from) const;
  void note_read(const Touch& touch);
  void write(const Touch& touch, Value value, Update update = {});
  bool follows_weight(const Operation& operation, const Touch& written);

  void add(const Operation& operation);
  void add(const Launch& copy);
  void add(const Operands& operands);

  // In dataflow_uses.cpp.
  UseId use(SliceId slice, int64_t offset);
  void use_beside(const Origin& origin, const Value& activation, const KernelInfo* kernel);
  UseId use_as(WeightRole role, const Origin& origin, Value& activation);
  void mark_data(const Origin& origin);
  void join_updated(const Operands& operands);
  void look_up(const Operands& operands);
  void add(const Gemm& gemm);
  void add(const Convolution& convolution);

  // In dataflow_collectives.cpp.
  void add(const Collective& collective);
  void reduce(const Collective& collective, Exchange& exchange);
  void gather(const Collective& collective, Exchange& exchange);
  void exchange_all(uint32_t communicator, const Touch& sent, const std::vector<Touch>& received);
  void pass_on();
  void note_fill(const Touch& buffer, uint32_t communicator);
  void note_copy(const Allocation& from, const Touch& to);

  const KernelTable& kernels_;
  LiveAllocations& live_;
  Exchanges& exchanges_;
  Evidence evidence_;
  WeightCopies copies_;
  std::unordered_map<Address, Value> values_;  // By allocation.
  std::map<Address, Update> written_in_step_;  // Lasting ranges, by a forward or backward pass.
  std::vector<Collective> point_to_point_;     // The NCCL group that is open.
  std::deque<Address> newest_;                 // The allocations that were allocated last.
  std::set<std::tuple<uint64_t, Address, uint32_t>> filled_in_pass_;  // By serial, address and communicator.
  std::set<Address> broadcast_allocations_;  // Made in the step, and sent from one rank to all.
  Value latest_;  // Stands in for the output of a kernel whose operands are not seen.

  uint64_t first_serial_ = 0, next_serial_ = 0;
  Phase phase_ = Phase::kUnknown;
  bool multiplied_ = false;  // Since the step or the latest backward pass began.
  int32_t episode_ = 0;
  KernelId kernel_ = 0;
  uint32_t pipeline_model_ = kNone;
};

}  // namespace fastmon
