// Tells the job's processes from all others.
#pragma once

#include <sys/types.h>

#include <set>
#include <vector>

namespace fastmon::guard {

// They are those below this process, which adopts their orphans, but for the children that it already had.
class Family {
 public:
  Family();

  bool has(pid_t process_or_thread) const;
  std::vector<pid_t> living() const;

  // Collects the exits of adopted orphans, as init would.
  void reap_orphans(const std::set<pid_t>& leaders) const;

  // Until the calling thread ends, only the shim's threads run.
  void freeze() const;

  // False if none was left.
  bool kill() const;

 private:
  std::set<pid_t> strangers_;
};

}  // namespace fastmon::guard
