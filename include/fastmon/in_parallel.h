// Shares independent pieces of work among the cores.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace fastmon {

// Calls work(i) for each i below `count`, in no particular order.
template <typename Work>
void in_parallel(size_t count, Work work) {
  // A scheduler grants fewer cores than the machine has, and each thread holds a rank's records.
  constexpr size_t kMostThreads = 16;
  cpu_set_t cores;
  const int granted = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min({count, kMostThreads, static_cast<size_t>(granted)}))
    helpers.push_back(std::async(std::launch::async, take_turns));
  take_turns();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace fastmon
