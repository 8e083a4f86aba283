#include "nullgpu/nccl/fabric.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <cerrno>
#include <climits>
#include <cstring>
#include <map>
#include <mutex>
#include <span>

#include "nullgpu/common/driver_client.h"
#include "nullgpu/common/settings.h"
#include "nullgpu/nccl/simulated_fabric.h"

namespace nullgpu {

// Starts as zeros. Pages that are never written cost nothing, which is most of it.
struct Segment {
  using Payload = std::array<char, kMaxPayloadBytes>;

  // A rank can be at most one round ahead of the slowest, so two of each post are enough.
  struct Post {
    int64_t arrival_ns;
    uint64_t signature;
    double scale;
    bool has_data;
  };

  struct Rank {
    std::atomic<uint32_t> doorbell;
    std::atomic<uint64_t> messages;
    std::array<Fabric::Message, 2> message;
    std::atomic<uint64_t> collectives;
    std::array<Post, 2> post;
  };

  // Holds one transfer at a time. The receiver works out its end.
  struct Channel {
    std::atomic<uint64_t> sent;
    std::atomic<uint64_t> received;
    int64_t arrival_ns;
    int64_t end_ns;
    size_t bytes;
    bool has_data;
  };

  uint64_t hash;
  std::array<Rank, kMaxRanks> ranks;
  std::array<std::array<Channel, kMaxRanks>, kMaxRanks> channels;  // From, to.
  std::array<std::array<Payload, 2>, kMaxRanks> collective_payloads;
  std::array<std::array<Payload, kMaxRanks>, kMaxRanks> channel_payloads;
};

namespace {

constexpr double kLatencySeconds = 10e-6;
constexpr double kBusBytesPerSecond = 200e9;

struct Created {
  std::mutex mutex;
  std::map<int64_t, Segment*> segments;
};

Segment* attach(int64_t id) {
  void* address = shmat(static_cast<int>(id), nullptr, 0);
  if (address == reinterpret_cast<void*>(-1)) return nullptr;
  madvise(address, sizeof(Segment), MADV_DONTDUMP);
  return static_cast<Segment*>(address);
}

[[noreturn]] void fail(const std::string& reason) {
  warn_once(reason);
  throw Failure{ncclSystemError};
}

// The bytes that cross each link, as nccl-tests counts them.
double bus_bytes(const Operation& operation, int size) {
  const auto bytes = static_cast<double>(operation.bytes());
  switch (operation.function) {
    case Function::kAllReduce:
      return 2 * bytes * (size - 1) / size;
    case Function::kAllGather:
    case Function::kReduceScatter:
      return bytes * (size - 1);
    default:
      return bytes;
  }
}

// Returns false, for zeros, if the data is too large to carry.
bool carry(Segment::Payload& payload, const void* source, size_t bytes) {
  return bytes <= payload.size() && find_driver()->read(payload.data(), source, bytes);
}

void deliver(void* destination, const char* data, size_t bytes) {
  data != nullptr ? find_driver()->write(destination, data, bytes) : find_driver()->clear(destination, bytes);
}

}  // namespace

SegmentId create_segment() {
  uint64_t hash = 0;
  require(getrandom(&hash, sizeof hash, 0) > 0, ncclSystemError);
  if (!settings().alone_folder.empty()) return {-1, hash};
  const int id = shmget(IPC_PRIVATE, sizeof(Segment), IPC_CREAT | SHM_NORESERVE | 0600);
  Segment* segment = id >= 0 ? attach(id) : nullptr;
  const std::string error = std::strerror(errno);
  shmctl(id, IPC_RMID, nullptr);
  if (segment == nullptr) fail("NCCL cannot create System V shared memory: " + error);
  segment->hash = hash;
  auto& created = immortal<Created>();
  const std::lock_guard lock(created.mutex);
  created.segments[id] = segment;
  return {id, segment->hash};
}

std::unique_ptr<Fabric> make_fabric(SegmentId id, int rank, int size) {
  if (settings().alone_folder.empty()) return std::make_unique<SharedFabric>(id, rank, size);
  return std::make_unique<SimulatedFabric>(id, rank, size);
}

SharedFabric::SharedFabric(SegmentId id, int rank, int size) : Fabric(id, rank, size) {
  if (size > kMaxRanks) fail("a communicator can have at most " + std::to_string(kMaxRanks) + " ranks");
  segment_ = attach(id.id);
  if (segment_ == nullptr || segment_->hash != id.hash) {
    fail("NCCL's unique id is not from a live process on this machine, where all ranks must run");
  }
}

SharedFabric::~SharedFabric() { shmdt(segment_); }

template <class Condition>
bool SharedFabric::wait_until(const Condition& condition) {
  std::atomic<uint32_t>& doorbell = segment_->ranks[rank].doorbell;
  for (;;) {
    const uint32_t rung = doorbell;
    if (condition()) return true;
    if (aborted_) return false;
    syscall(SYS_futex, &doorbell, FUTEX_WAIT, rung, nullptr, nullptr, 0);
  }
}

void SharedFabric::wake(int peer) {
  std::atomic<uint32_t>& doorbell = segment_->ranks[peer].doorbell;
  ++doorbell;
  syscall(SYS_futex, &doorbell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void SharedFabric::wake_all() {
  for (int peer = 0; peer < size; ++peer) wake(peer);
}

int64_t Fabric::duration_ns(const Operation& operation) const {
  const double seconds = kLatencySeconds + bus_bytes(operation, size) / kBusBytesPerSecond;
  return settings().instant ? 1 : static_cast<int64_t>(seconds * 1e9);
}

void SharedFabric::abort() {
  aborted_ = true;
  wake(rank);
}

std::vector<Fabric::Message> SharedFabric::all_gather(Message message) {
  const std::span ranks(segment_->ranks.data(), size);
  const uint64_t round = ++messages_;
  ranks[rank].message[round % 2] = message;
  ranks[rank].messages = round;
  const auto all_arrived = [&] {
    return std::ranges::all_of(ranks, [&](auto& peer) { return peer.messages >= round; });
  };
  if (all_arrived()) wake_all();
  require(wait_until(all_arrived), ncclInternalError);
  std::vector<Message> messages;
  for (const Segment::Rank& peer : ranks) messages.push_back(peer.message[round % 2]);
  return messages;
}

void SharedFabric::join() {
  all_gather({});
  auto& created = immortal<Created>();
  const std::lock_guard lock(created.mutex);
  if (auto entry = created.segments.extract(id.id)) shmdt(entry.mapped());
}

void SharedFabric::take_result(const Operation& operation, size_t slot) {
  const size_t bytes = operation.bytes();
  const auto data_of = [&](int peer, size_t offset = 0) -> const char* {
    return segment_->ranks[peer].post[slot].has_data ? &segment_->collective_payloads[peer][slot][offset]
                                                     : nullptr;
  };
  if (operation.function == Function::kBroadcast) {
    if (rank != operation.peer || operation.send != operation.receive) {
      deliver(operation.receive, data_of(operation.peer), bytes);
    }
  } else if (operation.function == Function::kAllGather) {
    for (int peer = 0; peer < size; ++peer) {
      deliver(static_cast<char*>(operation.receive) + peer * bytes, data_of(peer), bytes);
    }
  } else if (operation.function != Function::kReduce || rank == operation.peer) {
    std::vector<ReductionInput> inputs;
    inputs.reserve(size);
    const size_t offset = operation.function == Function::kReduceScatter ? rank * bytes : 0;
    for (int peer = 0; peer < size; ++peer)
      inputs.push_back({data_of(peer, offset), segment_->ranks[peer].post[slot].scale});
    std::vector<char> result;
    if (std::ranges::any_of(inputs, [](const ReductionInput& input) { return input.data != nullptr; })) {
      result.resize(bytes);
      reduce(operation, inputs, result.data());
    }
    deliver(operation.receive, result.empty() ? nullptr : result.data(), bytes);
  }
}

int64_t SharedFabric::run_collective(const Operation& operation, int64_t arrival_ns) {
  if (aborted_) return arrival_ns;
  const std::span ranks(segment_->ranks.data(), size);
  const uint64_t round = ++collectives_;
  const size_t slot = round % 2;
  const bool sends = operation.function != Function::kBroadcast || rank == operation.peer;
  const size_t send_bytes = operation.bytes() * (operation.function == Function::kReduceScatter ? size : 1);
  const uint64_t signature =
      operation.bytes() << 16 | operation.peer << 8 | static_cast<int>(operation.function);
  ranks[rank].post[slot] = {
      arrival_ns, signature, operation.scale,
      sends && carry(segment_->collective_payloads[rank][slot], operation.send, send_bytes)};
  ranks[rank].collectives = round;

  const auto all_arrived = [&] {
    return std::ranges::all_of(ranks, [&](auto& peer) { return peer.collectives >= round; });
  };
  if (all_arrived()) wake_all();
  if (!wait_until(all_arrived)) return now_ns();
  for (const Segment::Rank& peer : ranks) {
    arrival_ns = std::max(arrival_ns, peer.post[slot].arrival_ns);
    if (peer.post[slot].signature == signature) continue;
    warn_once("ranks disagree on a collective's kind, size or root, so it hangs; rank " +
              std::to_string(rank) + " is in " + function_name(operation.function) + " of " +
              std::to_string(operation.bytes()) + " bytes");
    wait_until([] { return false; });
    return now_ns();
  }
  take_result(operation, slot);
  return arrival_ns + duration_ns(operation);
}

// Posts the transfer, unless the channel still holds an earlier one.
bool SharedFabric::try_send(const Operation& operation, int64_t arrival_ns) {
  Segment::Channel& channel = segment_->channels[rank][operation.peer];
  if (channel.sent != channel.received) return false;
  channel.arrival_ns = arrival_ns;
  channel.bytes = operation.bytes();
  channel.has_data = carry(segment_->channel_payloads[rank][operation.peer], operation.send, channel.bytes);
  ++channel.sent;
  wake(operation.peer);
  return true;
}

// Returns the transfer's end, or zero if its sender has not arrived.
int64_t SharedFabric::try_receive(const Operation& operation, int64_t arrival_ns) {
  Segment::Channel& channel = segment_->channels[operation.peer][rank];
  if (channel.sent == channel.received) return 0;
  if (channel.bytes != operation.bytes()) {
    warn_once("rank " + std::to_string(rank) + " receives " + std::to_string(operation.bytes()) +
              " bytes where rank " + std::to_string(operation.peer) + " sends " +
              std::to_string(channel.bytes) + ", so both hang");
    return 0;
  }
  const char* data = channel.has_data ? segment_->channel_payloads[operation.peer][rank].data() : nullptr;
  deliver(operation.receive, data, channel.bytes);
  const int64_t end_ns = std::max(arrival_ns, channel.arrival_ns) + duration_ns(operation);
  channel.end_ns = end_ns;
  ++channel.received;
  wake(operation.peer);
  return end_ns;
}

// All the transfers progress together, in order for each peer and direction. A send waits for its receiver.
int64_t SharedFabric::run_transfers(const std::vector<Operation>& operations, int64_t arrival_ns) {
  enum class Stage : uint8_t { kWaiting, kSent, kDone };
  std::vector<Stage> stages(operations.size(), Stage::kWaiting);
  int64_t end_ns = arrival_ns;
  const auto progress = [&] {
    std::bitset<kMaxRanks> sending, receiving;
    for (size_t index = 0; index < operations.size() && !aborted_; ++index) {
      const Operation& operation = operations[index];
      Stage& stage = stages[index];
      auto busy = (operation.function == Function::kSend ? sending : receiving)[operation.peer];
      if (stage == Stage::kDone || busy) continue;
      int64_t ended_ns = 0;
      if (operation.function == Function::kRecv) {
        ended_ns = try_receive(operation, arrival_ns);
      } else if (stage == Stage::kWaiting) {
        if (try_send(operation, arrival_ns)) stage = Stage::kSent;
      } else if (const auto& channel = segment_->channels[rank][operation.peer];
                 channel.sent == channel.received) {
        ended_ns = channel.end_ns;
      }
      if (ended_ns != 0) stage = Stage::kDone;
      busy = ended_ns == 0;
      end_ns = std::max(end_ns, ended_ns);
    }
    return std::ranges::count(stages, Stage::kDone) == std::ssize(stages);
  };
  return wait_until(progress) ? end_ns : now_ns();
}

}  // namespace nullgpu
