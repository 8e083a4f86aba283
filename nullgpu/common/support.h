// What every stand-in library needs: failing a call, telling the user, and the clock.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace nullgpu {

// Ends the current API call with this status. The generated entry point catches it.
struct Failure {
  int status;
};

inline void require(bool condition, int status) {
  if (!condition) throw Failure{status};
}

template <class Call>
auto status_of(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const Failure& failure) {
    return static_cast<decltype(call())>(failure.status);
  }
}

// Returns a value through an API's output pointer. The result converts to any library's success.
template <class Status, class Out, class Value>
Status answer(Out* out, Value value, Status if_null) {
  if (out == nullptr) return if_null;
  *out = static_cast<Out>(value);
  return Status{};
}

// Process-wide state is made on first use and never destroyed, since calls arrive during start-up and exit.
template <class State>
State& immortal() {
  static auto* const state = new State;
  return *state;
}

// Prints one line on stderr, the first time that this text is given.
void warn_once(const std::string& message);

// Says that the null GPU lacks a call, and returns the status to fail it with.
long report_missing(const char* call, long status);

// Truncates to fit, and always terminates.
void copy_text(char* destination, size_t capacity, std::string_view text);

// Modelled times are on the monotonic clock, which all ranks on a machine share.
int64_t now_ns();
void sleep_until(int64_t time_ns);

constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace nullgpu
