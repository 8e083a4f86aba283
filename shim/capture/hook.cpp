#include "shim/capture/hook.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <string_view>

#include "shim/capture/handle_lookups.h"
#include "shim/leak_check.h"
#include "shim/loader/elf_object.h"
#include "shim/loader/scope.h"
#include "shim/session.h"

namespace fastmon::shim {

#define FASTMON_HOOK(wrapper, symbol) Hook(#symbol),
constinit std::array<Hook, hook_index::kCount> hooks{FASTMON_EACH_WRAPPER FASTMON_QUERIES(FASTMON_C_HOOK)};
#undef FASTMON_HOOK

namespace {

constinit std::atomic<bool> any_hook_bound{false};

uint64_t count_unloads() {
  uint64_t unloads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* count) {
        *static_cast<uint64_t*>(count) = info->dlpi_subs;
        return 1;
      },
      &unloads);
  return unloads;
}

Dl_info object_of(const void* address) {
  Dl_info object{};
  if (address == nullptr || dladdr(address, &object) == 0 || object.dli_fname == nullptr)
    object.dli_fname = "";
  return object;
}

// The definition among an object and its dependencies. Never the shim's own wrapper, nor another tool's
// wrapper ahead of it, which would lead back here.
void* find_from(const std::string& path, const char* name) {
  void* library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  void* found = dlsym(library, name);
  dlclose(library);
  const ElfObject shim = ElfObject::of_shim();
  const auto address = reinterpret_cast<uintptr_t>(found);
  const bool leads_back = shim.holds(address) || (shim.definition(name) && stands_ahead_of_shim(address));
  return leads_back ? nullptr : found;
}

// "libcublas" and "13", for an address in /lib/libcublas.so.13.1.0.
std::pair<std::string_view, std::string_view> library_and_major(const void* address) {
  std::string_view file = object_of(address).dli_fname;
  file.remove_prefix(file.rfind('/') + 1);
  const size_t suffix = file.find(".so.");
  if (suffix == std::string_view::npos) return {file, {}};
  const std::string_view version = file.substr(suffix + 4);
  return {file.substr(0, suffix), version.substr(0, version.find('.'))};
}

// The loader looks in the global scope first, but passes over a library of the wrong version there.
void* find_for(const std::string& caller_path, const char* name) {
  void* global = dlsym(RTLD_NEXT, name);
  void* local = find_from(caller_path, name);
  if (global == nullptr || local == nullptr) return global != nullptr ? global : local;
  const auto [global_library, global_major] = library_and_major(global);
  const auto [local_library, local_major] = library_and_major(local);
  return global_library == local_library && global_major != local_major ? local : global;
}

}  // namespace

std::vector<LoadedObject> loaded_objects() {
  std::vector<LoadedObject> objects;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        try {
          LoadedObject object{info->dlpi_name != nullptr ? info->dlpi_name : "", UINTPTR_MAX, 0};
          for (const auto* header = info->dlpi_phdr; header != info->dlpi_phdr + info->dlpi_phnum; ++header) {
            if (header->p_type != PT_LOAD) continue;
            object.begin = std::min(object.begin, info->dlpi_addr + header->p_vaddr);
            object.end = std::max(object.end, info->dlpi_addr + header->p_vaddr + header->p_memsz);
          }
          static_cast<std::vector<LoadedObject>*>(found)->push_back(std::move(object));
          return 0;
        } catch (const std::exception&) {
          return 1;
        }
      },
      &objects);
  return objects;
}

bool read_if_mapped(void* to, const void* from, size_t size) {
  const iovec local{to, size}, remote{const_cast<void*>(from), size};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == static_cast<ssize_t>(size);
}

void* Hook::bind(uintptr_t caller) noexcept {
  const KeepErrno keep_errno;
  const NoLeakCheck no_leak_check;
  void* target = nullptr;
  try {
    const std::vector<LoadedObject> objects = loaded_objects();
    LoadedObject from{"", caller, caller + 1};  // Generated code belongs to no object.
    for (const LoadedObject& object : objects) {
      if (object.holds(caller)) from = object;
    }
    // Each of the shim's stand-ins for dlsym serves one copy of a library.
    const bool from_shim = is_in_shim(reinterpret_cast<const void*>(caller));
    if (from_shim) from = {from.path, caller, caller + 1};
    if (const LookedUp* call = from_shim ? looked_up_call() : nullptr) {
      target = call->hook == this ? call->function : find_from(object_of(call->function).dli_fname, name_);
    }
    if (target == nullptr) target = find_for(from.path, name_);
    // After a tail call, the return address names an object that knows nothing of the library.
    for (auto object = objects.begin(); target == nullptr && object != objects.end(); ++object) {
      target = find_from(object->path, name_);
    }
    // A failure is not kept, since the library may be loaded later.
    if (target != nullptr) {
      dlopen(object_of(target).dli_fname, RTLD_LAZY | RTLD_NOLOAD);  // Keeps it from being unloaded.
      Binding* binding = first_taken_.exchange(true) ? new Binding : &first_;
      *binding = {from.begin, from.end - from.begin, target, bindings_.load()};
      while (!bindings_.compare_exchange_weak(binding->next, binding)) {
      }
      any_hook_bound = true;
    }
  } catch (const std::exception&) {
    if (target == nullptr) target = dlsym(RTLD_NEXT, name_);
  }
  dlerror();  // The job must not find an error of ours there.
  return target;
}

// Bindings are never freed, since other threads may be reading them.
void Hook::forget_unloaded_callers() noexcept {
  static constinit std::atomic<uint64_t> unloads_seen{0};
  if (!any_hook_bound || is_forked_after_cuda()) return;
  if (const uint64_t unloads = count_unloads(); unloads_seen.exchange(unloads) == unloads) return;
  contained([] {
    const std::vector<LoadedObject> objects = loaded_objects();
    for (Hook& hook : hooks) {
      for (const Binding* known = hook.bindings_; known != nullptr; known = known->next) {
        const auto holds_caller = [&](const LoadedObject& object) { return object.holds(known->begin); };
        if (std::ranges::none_of(objects, holds_caller)) hook.bindings_ = nullptr;
      }
    }
  });
}

}  // namespace fastmon::shim

extern "C" FASTMON_EXPORT int dlclose(void* library) noexcept {
  const int result = reinterpret_cast<decltype(&dlclose)>(dlsym(RTLD_NEXT, "dlclose"))(library);
  fastmon::shim::Hook::forget_unloaded_callers();
  return result;
}
