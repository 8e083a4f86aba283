// One rank's link to the others of its communicator.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "nullgpu/nccl/operation.h"

namespace nullgpu {

inline constexpr int kMaxRanks = 64;

struct Segment;

// What an ncclUniqueId holds.
struct SegmentId {
  int64_t id;
  uint64_t hash;  // Random, and NCCL's commHash.
};

// The segment stays attached to this process until one of its ranks has joined it.
SegmentId create_segment();

class Fabric {
 public:
  Fabric(SegmentId id, int rank, int size) : id(id), rank(rank), size(size) {}
  Fabric(const Fabric&) = delete;
  virtual ~Fabric() = default;

  // Waits for every rank on the host.
  virtual void join() = 0;
  using Message = std::array<int64_t, 2>;
  virtual std::vector<Message> all_gather(Message message) = 0;

  // These wait for the peers, move the data, and return the modelled end. Only one runs at a time.
  virtual int64_t run_collective(const Operation& operation, int64_t arrival_ns) = 0;
  virtual int64_t run_transfers(const std::vector<Operation>& operations, int64_t arrival_ns) = 0;

  // The modelled time from the last rank's arrival.
  int64_t duration_ns(const Operation& operation) const;

  // Ends every wait of this rank, now and later. Its peers are not told.
  virtual void abort() = 0;

  const SegmentId id;
  const int rank;
  const int size;
};

// To real peers, or with NULLGPU_ALONE to simulated ones.
std::unique_ptr<Fabric> make_fabric(SegmentId id, int rank, int size);

// Through a System V shared memory segment. The segment is marked for removal when it is made, so the kernel
// frees it with its last user, however the processes end.
class SharedFabric final : public Fabric {
 public:
  SharedFabric(SegmentId id, int rank, int size);
  ~SharedFabric() override;

  void join() override;
  std::vector<Message> all_gather(Message message) override;
  int64_t run_collective(const Operation& operation, int64_t arrival_ns) override;
  int64_t run_transfers(const std::vector<Operation>& operations, int64_t arrival_ns) override;
  void abort() override;

 private:
  template <class Condition>
  bool wait_until(const Condition& condition);
  void wake(int peer);
  void wake_all();
  void take_result(const Operation& operation, size_t slot);
  bool try_send(const Operation& operation, int64_t arrival_ns);
  int64_t try_receive(const Operation& operation, int64_t arrival_ns);

  Segment* segment_;
  uint64_t messages_ = 0;
  uint64_t collectives_ = 0;
  std::atomic<bool> aborted_ = false;
};

}  // namespace nullgpu
