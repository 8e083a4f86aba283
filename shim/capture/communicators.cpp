#include "shim/capture/communicators.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "shim/capture/driver.h"
#include "shim/capture/hook.h"
#include "shim/record/handle_table.h"
#include "shim/record/recorder.h"
#include "shim/session.h"

namespace fastmon::shim {
namespace {

struct Member {
  uint64_t hash = 0;  // 0: made by a call that the shim did not see.
  uint64_t splits = 0;
  bool blocking = true;
  const KnownCommunicator* known = nullptr;  // Null until it is in the trace.
};

// A communicator that NCCL has yet to store in `place`.
struct Child {
  ncclComm_t* place;
  uint64_t hash;
  bool blocking;
};

struct CommunicatorRegistry {
  std::mutex mutex;
  std::unordered_map<ncclComm_t, Member> members;
  std::vector<Child> children;
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> uses;
  std::deque<KnownCommunicator> known;
};

constinit HandleTable<KnownCommunicator, 12> in_use;

CommunicatorRegistry& communicator_registry() {
  static CommunicatorRegistry instance;
  return instance;
}

template <typename Work>
void with_registry(Work&& work) {
  if (is_off()) return;
  contained([&] {
    const std::lock_guard lock(communicator_registry().mutex);
    work(communicator_registry());
  });
}

uint64_t mix(uint64_t seed, uint64_t value) { return hash_bytes(&value, sizeof value, seed); }

// Equal inputs can make several communicators, as under NCCL_COMM_ID. Each member counts them alike.
uint64_t distinct(CommunicatorRegistry& all, uint64_t hash, uint64_t member) {
  return mix(hash, all.uses[{hash, member}]++);
}

void announce(CommunicatorRegistry& all, ncclComm_t handle, Member& member, int rank, int size, int device) {
  const auto id = static_cast<uint32_t>(all.known.size() + 1);
  member.known =
      &all.known.emplace_back(KnownCommunicator{handle, id, static_cast<int16_t>(device), member.blocking});
  in_use.insert(member.known);
  record(device, Communicator{id, member.hash, rank, size});
}

// The job may have freed the place by now.
ncclComm_t read_place(ncclComm_t* place) {
  ncclComm_t handle = nullptr;
  return read_if_mapped(static_cast<void*>(&handle), static_cast<void*>(place), sizeof(void*)) ? handle
                                                                                               : nullptr;
}

void adopt_children(CommunicatorRegistry& all, const auto& read) {
  std::erase_if(all.children, [&](const Child& child) {
    ncclComm_t handle = read(child);
    if (handle != nullptr) all.members[handle] = {.hash = child.hash, .blocking = child.blocking};
    return handle != nullptr;
  });
}

// A communicator that does not block appears in its place at some moment before its first use.
Member& member_of(CommunicatorRegistry& all, ncclComm_t handle) {
  if (!all.members.contains(handle)) {
    adopt_children(all,
                   [&](const Child& child) { return read_place(child.place) == handle ? handle : nullptr; });
  }
  return all.members[handle];
}

void add_child(CommunicatorRegistry& all, ncclComm_t* place, uint64_t hash, bool blocking, bool ready) {
  std::erase_if(all.children, [&](const Child& child) { return child.place == place; });
  if (!ready) {
    all.children.push_back({place, hash, blocking});
  } else if (*place != nullptr) {
    all.members[*place] = {.hash = hash, .blocking = blocking};
  }
}

int ask(ncclResult_t (*question)(ncclComm_t, int*), ncclComm_t handle, int otherwise) {
  int answer = 0;
  return question != nullptr && question(handle, &answer) == ncclSuccess ? answer : otherwise;
}

}  // namespace

uint64_t hash_bytes(const void* bytes, size_t size, uint64_t seed) {
  uint64_t hash = seed ^ 0xcbf29ce484222325;  // FNV-1a, which is the same in every build.
  for (size_t i = 0; i < size; ++i) hash = (hash ^ static_cast<const uint8_t*>(bytes)[i]) * 0x100000001b3;
  return hash ^ hash >> 29;
}

void add_communicator(ncclComm_t handle, uint64_t hash, int rank, int size, bool ready, const void* caller) {
  if (handle == nullptr || is_off()) return;
  int device = current_device();
  if (ready) device = ask(FASTMON_REAL(ncclCommCuDevice, caller), handle, device);
  with_registry([&](CommunicatorRegistry& all) {
    Member& member = all.members[handle] = {.hash = distinct(all, hash, rank)};
    member.blocking = ready || this_thread.group_depth > 0;
    announce(all, handle, member, rank, size, device);
  });
}

void add_split(ncclComm_t parent, int color, ncclComm_t* place, bool ready) {
  with_registry([&](CommunicatorRegistry& all) {
    Member& from = member_of(all, parent);
    const uint64_t hash = from.hash == 0 ? 0 : mix(mix(from.hash, from.splits++), color);
    if (color != NCCL_SPLIT_NOCOLOR) add_child(all, place, hash, ready || this_thread.group_depth > 0, ready);
  });
}

void add_shrunk(ncclComm_t parent, const int* excluded, int count, ncclComm_t* place, bool ready) {
  with_registry([&](CommunicatorRegistry& all) {
    std::vector<int> ranks(excluded, excluded + std::max(count, 0));
    std::ranges::sort(ranks);
    const uint64_t from = member_of(all, parent).hash;
    const uint64_t hash = hash_bytes(ranks.data(), ranks.size() * sizeof(int), ~from);
    add_child(all, place, from == 0 ? 0 : distinct(all, hash, reinterpret_cast<uintptr_t>(parent)),
              ready || this_thread.group_depth > 0, ready);
  });
}

void settle_children() {
  with_registry([](CommunicatorRegistry& all) {
    adopt_children(all,
                   [](const Child& child) { return child.blocking ? read_place(child.place) : nullptr; });
  });
}

void remove_communicator(ncclComm_t handle) {
  with_registry([&](CommunicatorRegistry& all) {
    all.members.erase(handle);
    in_use.clear();
  });
}

const KnownCommunicator* recorded_communicator(ncclComm_t handle) {
  const KnownCommunicator* known = nullptr;
  with_registry([&](CommunicatorRegistry& all) {
    if (const auto member = all.members.find(handle); member != all.members.end())
      known = member->second.known;
  });
  return known;
}

const KnownCommunicator* find_communicator(ncclComm_t handle, const void* caller) {
  const KnownCommunicator* known = in_use.find(handle);
  if (known != nullptr) return known;
  const KeepErrno keep_errno;
  const int rank = ask(FASTMON_REAL(ncclCommUserRank, caller), handle, -1);
  const int size = ask(FASTMON_REAL(ncclCommCount, caller), handle, 0);
  const int device = ask(FASTMON_REAL(ncclCommCuDevice, caller), handle, current_device());
  with_registry([&](CommunicatorRegistry& all) {
    Member& member = member_of(all, handle);
    if (member.known == nullptr) announce(all, handle, member, rank, size, device);
    in_use.insert(known = member.known);
  });
  return known;
}

}  // namespace fastmon::shim
