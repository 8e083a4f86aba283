// A program may probe for cuBLAS or NCCL, and must not find the shim's wrapper where no real function exists.
// The shim's dlsym sees to most probes. This file patches newly loaded objects for the other two:
// - A weak reference, which the loader binds to the wrapper, is set to null before anyone reads it.
// - A library opened with RTLD_DEEPBIND, which would call the C library's dlsym, is bound to the shim's.
//
// The hook is __gmon_start__, which the start-up code of every program and library calls if it is defined:
// after the loader has bound all that it is loading, and before their constructors. Wrapping dlopen would
// come too late, and would lose the caller's search path.
#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <optional>
#include <utility>
#include <vector>

#include "shim/loader/elf_object.h"
#include "shim/loader/scope.h"

namespace fastmon::shim {
namespace {

constexpr const char* kHookName = "__gmon_start__";

struct WeakReference {
  ElfObject object;
  ElfObject::Reference reference;
};

// New objects are the last in the loader's list. Where some have gone again, a few older ones are visited
// too.
template <typename Visit>
void for_each_new_object(const Visit& visit) {
  static constinit uint64_t loads_seen = 0;  // The loader's lock guards it.
  any_loaded([&](const dl_phdr_info& first) {
    const uint64_t loads = first.dlpi_adds - loads_seen;
    loads_seen = first.dlpi_adds;
    if (loads == 0) return true;
    uint64_t left = 0;
    any_loaded([&](const dl_phdr_info&) { return ++left == 0; });
    any_loaded([&](const dl_phdr_info& info) {
      if (left-- <= loads) visit(ElfObject(info));
      return false;
    });
    return true;
  });
}

// The C library, unless another tool defines dlsym too. Then an unresolved call could be meant for either.
std::optional<ElfObject> only_other_dlsym() {
  std::optional<ElfObject> found;
  const bool several = any_loaded([&](const dl_phdr_info& info) {
    const ElfObject object(info);
    if (object.is_shim() || object.definition("dlsym") == nullptr) return false;
    return std::exchange(found, object).has_value();
  });
  return several ? std::nullopt : found;
}

// A lazy call points into its own object until it is first made, so it does not show whether the object was
// opened with RTLD_DEEPBIND. If it was not, this writes what the loader would have.
void bind_to_shims_dlsym(const ElfObject& object, const ElfObject& shim) {
  const auto rebind = [&](const ElfObject::Reference& reference) {
    if (reference.symbol.st_shndx != SHN_UNDEF || !same_name(reference.name, "dlsym")) return;
    const ElfObject::Symbol* own = shim.definition("dlsym");
    const std::optional<ElfObject> libc = only_other_dlsym();
    if (own != nullptr && libc && (object.holds(*reference.slot) || libc->holds(*reference.slot)))
      object.rebind(reference, shim.base() + own->st_value);
  };
  object.for_each_call(rebind);
  object.for_each_address_taken(rebind);
}

void patch_new_objects() {
  // The first call is for the objects that came with the program, which cannot be deep-bound.
  static constinit std::atomic<bool> called{false};
  const bool by_dlopen = called.exchange(true);
  const ElfObject shim = ElfObject::of_shim();
  std::vector<WeakReference> bound_to_shim;
  for_each_new_object([&](const ElfObject& object) {
    if (by_dlopen && is_preloaded()) bind_to_shims_dlsym(object, shim);
    object.for_each_address_taken([&](const ElfObject::Reference& reference) {
      const bool weak = ELF64_ST_BIND(reference.symbol.st_info) == STB_WEAK;
      if (weak && reference.symbol.st_shndx == SHN_UNDEF && shim.holds(*reference.slot - reference.addend) &&
          !same_name(reference.name, kHookName) && !object.is_shim())
        bound_to_shim.push_back({object, reference});
    });
  });
  for (const auto& [object, reference] : bound_to_shim) {
    if (dlsym(RTLD_NEXT, reference.name) != nullptr) continue;
    dlerror();
    if (!is_defined_beside(reference.name, reinterpret_cast<uintptr_t>(reference.slot)))
      object.rebind(reference, 0);
  }
}

// That of another tool that was loaded with the program, or null. The first call comes before any dlopen.
uintptr_t next_hook() {
  static constinit std::atomic<bool> searched{false};
  static constinit std::atomic<uintptr_t> hook{0};
  if (searched.exchange(true) || !is_preloaded()) return hook;
  bool behind_shim = false;
  any_loaded([&](const dl_phdr_info& info) {
    const ElfObject object(info);
    if (const ElfObject::Symbol* symbol = behind_shim ? object.definition(kHookName) : nullptr)
      hook = object.base() + symbol->st_value;
    behind_shim |= object.is_shim();
    return hook != 0;
  });
  return hook;
}

}  // namespace
}  // namespace fastmon::shim

extern "C" [[gnu::visibility("default")]] void __gmon_start__() {
  const int error = errno;
  try {
    fastmon::shim::patch_new_objects();
  } catch (const std::bad_alloc&) {
    // A wrapper that stays bound returns its library's error code.
  }
  errno = error;
  if (const uintptr_t next = fastmon::shim::next_hook()) reinterpret_cast<void (*)()>(next)();
}
