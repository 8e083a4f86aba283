// A system call of the job that waits for the guard, and the guard's answer.
#pragma once

#include <linux/seccomp.h>

#include <array>
#include <functional>
#include <vector>

#include "estimate/guard/job_thread.h"

namespace fastmon::guard {

using Arguments = std::array<uint64_t, 6>;

// Copies bytes into the thread's memory for the length of the call, and gives their address.
using Push = std::function<uint64_t(const void* data, size_t size)>;
using Rewrite = std::function<void(Arguments& arguments, const Push& push)>;

struct Answer {
  enum Kind : uint8_t { kAllow, kReturn, kRedirect };

  // The kernel carries the call out.
  static Answer allow() { return {kAllow}; }
  // The guard has dealt with it.
  static Answer result(int64_t value) { return {kReturn, value}; }
  static Answer error(int number) { return {kReturn, -number}; }
  // The thread makes it again with other arguments. That call is judged like any other.
  static Answer redirect(Rewrite rewrite) { return {kRedirect, 0, std::move(rewrite)}; }

  Kind kind;
  int64_t value = 0;
  Rewrite rewrite = {};
};

class Call {
 public:
  Call(int listener, const seccomp_notif& request) : listener_(listener), request_(request) {}

  int number() const { return request_.data.nr; }
  uint64_t argument(int index) const { return request_.data.args[index]; }
  int integer(int index) const { return static_cast<int>(argument(index)); }
  JobThread thread() const { return JobThread(static_cast<pid_t>(request_.pid)); }

  // Gives the job a copy of our descriptor, in place of its descriptor `as` if that is not -1.
  int give(int descriptor, bool close_on_exec, int as = -1) const;

  void allow() const;
  void finish(int64_t result) const;  // A negative one is an error's number.

 private:
  int listener_;
  seccomp_notif request_;
};

// Calls whose argument, under the mask, has the value (or any other) need no answer, and the kernel runs
// them.
struct Exemption {
  int argument = -1;
  uint64_t mask = ~uint64_t{0}, value = 0;
  bool any_other = false;
};

struct Route {
  int number;
  std::function<Answer(const Call&)> answer;
  Exemption exemption = {};
};

using Routes = std::vector<Route>;

}  // namespace fastmon::guard
