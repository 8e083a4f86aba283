// What tasks say to each other: the leader's requests, and the partial results that answer them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "analyzer/gather/link.h"
#include "analyzer/gather/own_disk.h"

namespace fastmon {

struct TaskRequest {
  enum Kind : uint8_t { kList, kRead, kLeave } kind = kLeave;
  std::vector<ListedTrace> files;  // To read.
  std::string step_kernel;
};

// For a TaskRequest, DiskView or DiskListing. Receiving throws std::runtime_error.
template <typename Message>
void send_message(const TaskLink& link, const Message& message);
template <typename Message>
Message receive_message(const TaskLink& link);

void send_outcomes(const TaskLink& link, const std::vector<FileOutcome>& outcomes);
std::vector<FileOutcome> receive_outcomes(const TaskLink& link, size_t count);

}  // namespace fastmon
