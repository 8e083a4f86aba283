// Finds out which of a launcher's tasks see the same files as this one, without a socket and without writing.
//
// Each task holds a read lock on a byte of its own, far past the end of the first file under the paths. A
// task whose lock shows here has that very file. Each then stands in for the tasks after it, up to the next
// whose lock it has seen. So every task's share is done on every disk: once if all locks are seen, and more
// often if a task starts late or the file system keeps its locks to each node.
#pragma once

#include <chrono>
#include <cstdint>
#include <future>
#include <string>
#include <vector>

#include "analyzer/read/reduce/task_place.h"

namespace fastmon {

class FileSharers {
 public:
  // Takes the locks, and starts to look for those of others.
  FileSharers(const TaskPlace& place, const std::vector<std::string>& paths);

  // Waits, so that tasks that start a little later see the locks too.
  ~FileSharers();
  FileSharers(const FileSharers&) = delete;
  FileSharers& operator=(const FileSharers&) = delete;

  // Whether that task's share of the files falls to this one. Waits for the search, unless it is this task.
  bool stands_in_for(int task) const;

 private:
  void lock_witnesses(const std::vector<std::string>& paths);
  bool sees(int task) const;
  int find_next_sharer() const;

  int index_, count_;
  uint64_t key_;
  std::vector<int> witnesses_;  // A locked file on each file system that the paths lead to.
  std::chrono::steady_clock::time_point deadline_;
  std::shared_future<int> distance_;  // To the next task that shares the files, counting round.
};

}  // namespace fastmon
