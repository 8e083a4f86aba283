// Gives each NCCL communicator a hash that is the same on all its members, from what each was told when it
// was made. The shim makes no collective of its own.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>

namespace fastmon::shim {

struct KnownCommunicator {
  const void* handle = nullptr;
  uint32_t id = 0;
  int16_t device = 0;
  bool blocking = true;  // Otherwise a helper thread launches its kernels, even before the call returns.
};

uint64_t hash_bytes(const void* bytes, size_t size, uint64_t seed = 0);

// `caller` is the code that called NCCL, throughout. A `ready` communicator can be asked for its device.
void add_communicator(ncclComm_t handle, uint64_t hash, int rank, int size, bool ready, const void* caller);

// Every member of `parent` calls this for each split, even one that gets no communicator from it.
void add_split(ncclComm_t parent, int color, ncclComm_t* place, bool ready);
void add_shrunk(ncclComm_t parent, const int* excluded, int count, ncclComm_t* place, bool ready);

// Inside a group, NCCL fills in `place` only when the group ends.
void settle_children();

void remove_communicator(ncclComm_t handle);

// Asks NCCL nothing, so it is safe for one that has failed. Null if it is not in the trace.
const KnownCommunicator* recorded_communicator(ncclComm_t handle);

// For a communicator that is being used. Takes no lock after the first time. Null if the shim failed.
const KnownCommunicator* find_communicator(ncclComm_t handle, const void* caller);

}  // namespace fastmon::shim
