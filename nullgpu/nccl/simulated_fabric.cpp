#include "nullgpu/nccl/simulated_fabric.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "nullgpu/common/driver_client.h"
#include "nullgpu/common/settings.h"

namespace nullgpu {
namespace {

constexpr size_t kMostKeptBytes = 1024;
constexpr int64_t kMostKeptMessages = 4096;

// Empty for zeros, and where all the copies together are too large to carry.
std::vector<char> payload(const void* source, size_t bytes, int copies = 1) {
  std::vector<char> data(bytes * copies <= kMaxPayloadBytes ? bytes : 0);
  if (!find_driver()->read(data.data(), source, data.size())) data.clear();
  return data;
}

void deliver(void* destination, const std::vector<char>& data, size_t bytes) {
  data.empty() ? find_driver()->clear(destination, bytes)
               : find_driver()->write(destination, data.data(), bytes);
}

}  // namespace

std::vector<Fabric::Message> SimulatedFabric::all_gather(Message message) {
  std::vector<Message> messages(size, message);
  return messages;
}

void SimulatedFabric::gather(const Operation& operation) const {
  const std::vector<char> own = payload(operation.send, operation.bytes(), size);
  std::vector<char> all;
  for (int peer = 0; peer < size && !own.empty(); ++peer) all.insert(all.end(), own.begin(), own.end());
  deliver(operation.receive, all, operation.bytes() * size);
}

void SimulatedFabric::reduce_copies(const Operation& operation) const {
  const size_t bytes = operation.bytes();
  const size_t offset = operation.function == Function::kReduceScatter ? rank * bytes : 0;
  const std::vector<char> own = payload(static_cast<const char*>(operation.send) + offset, bytes, size);
  std::vector<char> result(own.size());
  if (!own.empty())
    reduce(operation, std::vector(size, ReductionInput{own.data(), operation.scale}), result.data());
  deliver(operation.receive, result, bytes);
}

std::string SimulatedFabric::file_of(int from, int to, size_t bytes) const {
  return settings().alone_folder + "/" + std::to_string(id.hash) + "-" + std::to_string(from) + "-" +
         std::to_string(to) + "-" + std::to_string(bytes);
}

void SimulatedFabric::keep(const Operation& operation, int to) {
  const size_t bytes = operation.bytes();
  if (bytes == 0 || bytes > kMostKeptBytes) return;
  const std::string path = file_of(rank, to, bytes);
  if (++messages_[path] > kMostKeptMessages) return;
  std::vector<char> data(bytes);
  find_driver()->read(data.data(), operation.send, bytes);
  const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (write(file, data.data(), bytes) < 0) warn_once("cannot write in " + settings().alone_folder);
  close(file);
}

// A rank that outlasts its sender gets the last message again.
bool SimulatedFabric::replay(const Operation& operation, int to) {
  const auto bytes = static_cast<int64_t>(operation.bytes());
  if (bytes == 0 || operation.bytes() > kMostKeptBytes) return false;
  const std::string path = file_of(operation.peer, to, operation.bytes());
  const int64_t number = messages_[path]++;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const int64_t kept = lseek(file, 0, SEEK_END) / bytes;
  std::vector<char> data(operation.bytes());
  const bool found = pread(file, data.data(), data.size(), std::min(number, kept - 1) * bytes) == bytes;
  close(file);
  if (found) deliver(operation.receive, data, data.size());
  return found;
}

int64_t SimulatedFabric::run_collective(const Operation& operation, int64_t arrival_ns) {
  if (operation.function == Function::kAllGather) {
    gather(operation);
  } else if (operation.function != Function::kBroadcast) {
    if (operation.function != Function::kReduce || rank == operation.peer) reduce_copies(operation);
  } else if (rank == operation.peer) {
    keep(operation, size);
    if (operation.send != operation.receive)
      deliver(operation.receive, payload(operation.send, operation.bytes()), operation.bytes());
  } else {
    replay(operation, size);  // Otherwise the root is taken to hold what this rank does.
  }
  return arrival_ns + duration_ns(operation);
}

// In an all-to-all, a peer that has left no message sends what this rank sends to itself, since it holds the
// same. In any other exchange it sends back what it is sent in the same group.
int64_t SimulatedFabric::run_transfers(const std::vector<Operation>& operations, int64_t arrival_ns) {
  std::map<std::pair<int, size_t>, const void*> sent;
  int64_t longest_ns = 0;
  for (const Operation& operation : operations) {
    longest_ns = std::max(longest_ns, duration_ns(operation));
    if (operation.function != Function::kSend) continue;
    sent[{operation.peer, operation.bytes()}] = operation.send;
    if (operation.peer != rank) keep(operation, operation.peer);
  }
  for (const Operation& operation : operations) {
    if (operation.function != Function::kRecv || (operation.peer != rank && replay(operation, rank)))
      continue;
    auto echo = sent.find({rank, operation.bytes()});
    if (echo == sent.end()) echo = sent.find({operation.peer, operation.bytes()});
    deliver(operation.receive,
            echo != sent.end() ? payload(echo->second, operation.bytes()) : std::vector<char>(),
            operation.bytes());
  }
  return arrival_ns + longest_ns;
}

}  // namespace nullgpu
