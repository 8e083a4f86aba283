// Finds the function that a wrapper's caller would have reached without the shim.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "shim/capture/hook_table.h"

#define FASTMON_CALLER __builtin_return_address(0)

// The real function of a row in hook_table.h, for the code at `caller`. Null if no library has it.
#define FASTMON_TARGET(name, caller) ::fastmon::shim::hooks[::fastmon::shim::hook_index::name].target(caller)
#define FASTMON_REAL(name, caller) reinterpret_cast<decltype(&name)>(FASTMON_TARGET(name, caller))

// For a list that passes through a macro in parentheses.
#define FASTMON_UNPACK(...) __VA_ARGS__

namespace fastmon::shim {

// Two major versions of a library can serve different callers in one process, so each calling object has
// its own binding.
class alignas(64) Hook {
 public:
  constexpr explicit Hook(const char* name) : name_(name) {}

  const char* name() const { return name_; }

  void* target(const void* caller) {
    const auto address = reinterpret_cast<uintptr_t>(caller);
    for (const Binding* known = bindings_.load(std::memory_order_acquire); known != nullptr;
         known = known->next) {
      if (address - known->begin < known->size) return known->target;
    }
    return bind(address);
  }

  // The next library may be mapped where one was unloaded, and need another major version.
  static void forget_unloaded_callers() noexcept;

 private:
  struct Binding {
    uintptr_t begin = 0, size = 0;
    void* target = nullptr;
    const Binding* next = nullptr;
  };

  void* bind(uintptr_t caller) noexcept;

  const char* name_;
  std::atomic<const Binding*> bindings_{nullptr};
  Binding first_;  // Most hooks have one caller, whose binding then takes no second cache line.
  std::atomic<bool> first_taken_{false};
};

namespace hook_index {
#define FASTMON_HOOK(wrapper, symbol) wrapper,
enum : uint8_t { FASTMON_EACH_WRAPPER FASTMON_QUERIES(FASTMON_C_HOOK) kCount };
#undef FASTMON_HOOK
}  // namespace hook_index

[[gnu::visibility("hidden")]] extern constinit std::array<Hook, hook_index::kCount> hooks;

struct LoadedObject {
  std::string path;  // Empty for the program.
  uintptr_t begin = 0, end = 0;

  bool holds(uintptr_t address) const { return address >= begin && address < end; }
};

std::vector<LoadedObject> loaded_objects();

// Copies memory that may not be there, without a fault.
bool read_if_mapped(void* to, const void* from, size_t size);

}  // namespace fastmon::shim
