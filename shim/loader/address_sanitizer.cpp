// AddressSanitizer's shared runtime ends the process unless it is the first library, for fear of one that
// takes its malloc. The shim takes none, so it turns that check off.
//
// Defining __asan_default_options would not do: a program's own definition would win, and a library's would
// lose. So the runtime's call is rebound to a function that adds to the answer. The runtime asks before any
// constructor runs, and only the resolver of an indirect function comes earlier.
#include "shim/loader/elf_object.h"

// The program's, or else the runtime's own, which is empty. Null in a process without the sanitizer.
extern "C" [[gnu::weak]] const char* __asan_default_options();

namespace fastmon::shim {
namespace {

const char* options_without_order_check() {
  static constexpr char kAdded[] = ":verify_asan_link_order=0";
  static char options[16 << 10];
  const char* own = __asan_default_options();
  size_t size = 0;
  for (; own != nullptr && own[size] != '\0'; ++size) {
    if (size + sizeof kAdded == sizeof options) return own;
    options[size] = own[size];
  }
  for (const char letter : kAdded) options[size++] = letter;
  return options;
}

// A runtime ahead of the shim needs no help, and the loader has not relocated it yet.
void rebind_options_behind_shim() {
  bool behind_shim = false;
  any_loaded([&](const dl_phdr_info& info) {
    const ElfObject object(info);
    const auto rebind = [&](const ElfObject::Reference& reference) {
      if (same_name(reference.name, "__asan_default_options"))
        object.rebind(reference, reinterpret_cast<uintptr_t>(&options_without_order_check));
    };
    if (behind_shim && object.definition("__asan_init") != nullptr) {
      object.for_each_call(rebind);
      object.for_each_address_taken(rebind);
    }
    behind_shim |= object.is_shim();
    return false;
  });
}

}  // namespace

extern "C" [[gnu::used]] void (*fastmon_while_relocating())() {
  if (&__asan_default_options != nullptr) rebind_options_behind_shim();
  return [] {};
}

[[gnu::ifunc("fastmon_while_relocating"), gnu::visibility("hidden")]] void resolved_while_relocating();

// Without a caller, the loader would not resolve it.
[[gnu::constructor]] static void keep_resolver() { resolved_while_relocating(); }

}  // namespace fastmon::shim
