// The program or a library, read where the dynamic loader mapped it. Unlike dlopen and dlsym, this runs no
// constructor, allocates nothing and leaves dlerror alone.
//
// The code in this folder runs before the job's constructors, and before a sanitizer is ready. So it compares
// strings by hand, is never instrumented, and is compiled to call no function that it does not name.
#pragma once

#include <link.h>

#include <cstdint>
#include <span>
#include <type_traits>

namespace fastmon::shim {

bool same_name(const char* one, const char* other);

class ElfObject {
 public:
  using Symbol = ElfW(Sym);

  // A word that the loader fills with the address of a symbol.
  struct Reference {
    const Symbol& symbol;
    const char* name;
    uintptr_t* slot;
    uintptr_t addend;
  };

  explicit ElfObject(const dl_phdr_info& info);
  static ElfObject of_shim();

  uintptr_t base() const { return base_; }
  bool is_shim() const;
  bool holds(uintptr_t address) const;
  const char* file_name() const;  // Without its folder. Empty for the program.

  // Null unless this object exports the name.
  const Symbol* definition(const char* name) const;

  // Whether `other` is among its direct dependencies.
  bool needs(const ElfObject& other) const;

  // Those by which it takes an address, and those by which it only calls.
  template <typename Visit>
  void for_each_address_taken(const Visit& visit) const {
    for_each_in(data_relocations_, visit);
  }
  template <typename Visit>
  void for_each_call(const Visit& visit) const {
    for_each_in(call_relocations_, visit);
  }

  // Also where the loader has made the slot read-only since. Does nothing if that cannot be undone.
  void rebind(const Reference& reference, uintptr_t address) const;

 private:
  using Relocations = std::span<const ElfW(Rela)>;

  template <typename Visit>
  void for_each_in(Relocations relocations, const Visit& visit) const {
    for (const ElfW(Rela) & relocation : relocations) {
      const Symbol& symbol = symbols_[ELF64_R_SYM(relocation.r_info)];
      visit(Reference{symbol, names_ + symbol.st_name,
                      reinterpret_cast<uintptr_t*>(base_ + relocation.r_offset),
                      static_cast<uintptr_t>(relocation.r_addend)});
    }
  }

  void read_dynamic_section();
  bool defines_at(uint32_t index, const char* name) const;

  uintptr_t base_;
  const char* path_;
  std::span<const ElfW(Phdr)> segments_;
  const ElfW(Dyn) * dynamic_ = nullptr;
  const Symbol* symbols_ = nullptr;
  const char *names_ = nullptr, *soname_ = "";
  const uint32_t *gnu_hash_ = nullptr, *old_hash_ = nullptr;
  Relocations data_relocations_, call_relocations_;
};

// Visits the loader's entries in load order until `visit` returns true, and says whether it did. Meanwhile no
// object is unloaded. `visit` may come here again, but must not call dlopen or dlsym, whose lock comes first.
template <typename Visit>
bool any_loaded(Visit&& visit) {
  const auto call = [](dl_phdr_info* info, size_t, void* function) {
    return (*static_cast<std::remove_reference_t<Visit>*>(function))(*info) ? 1 : 0;
  };
  return dl_iterate_phdr(call, &visit) != 0;
}

}  // namespace fastmon::shim
