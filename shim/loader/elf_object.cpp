#include "shim/loader/elf_object.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// The linker's mark at the start of the shim.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[];

namespace fastmon::shim {

bool same_name(const char* one, const char* other) {
  for (; *one == *other; ++one, ++other) {
    if (*one == '\0') return true;
  }
  return false;
}

ElfObject::ElfObject(const dl_phdr_info& info)
    : base_(info.dlpi_addr),
      path_(info.dlpi_name != nullptr ? info.dlpi_name : ""),
      segments_(info.dlpi_phdr, info.dlpi_phnum) {
  for (const auto& segment : segments_) {
    if (segment.p_type == PT_DYNAMIC) dynamic_ = reinterpret_cast<const ElfW(Dyn)*>(base_ + segment.p_vaddr);
  }
  if (dynamic_ != nullptr) read_dynamic_section();
}

ElfObject ElfObject::of_shim() {
  const auto base = reinterpret_cast<uintptr_t>(__ehdr_start);
  const auto& header = *reinterpret_cast<const ElfW(Ehdr)*>(base);
  return ElfObject({.dlpi_addr = base,
                    .dlpi_phdr = reinterpret_cast<const ElfW(Phdr)*>(base + header.e_phoff),
                    .dlpi_phnum = header.e_phnum});
}

void ElfObject::read_dynamic_section() {
  const ElfW(Rela)* data = nullptr, *calls = nullptr;
  size_t data_count = 0, call_count = 0, without_symbol = 0, soname = 0;
  for (const auto* entry = dynamic_; entry->d_tag != DT_NULL; ++entry) {
    const uintptr_t value = entry->d_un.d_val;
    // The loader adds the base itself, unless the section is read-only.
    const uintptr_t address = value < base_ ? base_ + value : value;
    switch (entry->d_tag) {
      // clang-format off
      case DT_SYMTAB: symbols_ = reinterpret_cast<const Symbol*>(address); break;
      case DT_STRTAB: names_ = reinterpret_cast<const char*>(address); break;
      case DT_GNU_HASH: gnu_hash_ = reinterpret_cast<const uint32_t*>(address); break;
      case DT_HASH: old_hash_ = reinterpret_cast<const uint32_t*>(address); break;
      case DT_SONAME: soname = value; break;
      case DT_RELA: data = reinterpret_cast<const ElfW(Rela)*>(address); break;
      case DT_RELASZ: data_count = value / sizeof *data; break;
      case DT_RELACOUNT: without_symbol = value; break;
      case DT_JMPREL: calls = reinterpret_cast<const ElfW(Rela)*>(address); break;
      case DT_PLTRELSZ: call_count = value / sizeof *calls; break;
      default: break;
        // clang-format on
    }
  }
  if (symbols_ == nullptr || names_ == nullptr) return;
  soname_ = names_ + soname;
  if (data != nullptr && without_symbol < data_count)
    data_relocations_ = {data + without_symbol, data_count - without_symbol};
  if (calls != nullptr) call_relocations_ = {calls, call_count};
}

bool ElfObject::is_shim() const { return base_ == reinterpret_cast<uintptr_t>(__ehdr_start); }

bool ElfObject::holds(uintptr_t address) const {
  for (const auto& segment : segments_) {
    if (segment.p_type == PT_LOAD && address - base_ - segment.p_vaddr < segment.p_memsz) return true;
  }
  return false;
}

const char* ElfObject::file_name() const {
  const char* name = path_;
  for (const char* letter = path_; *letter != '\0'; ++letter) {
    if (*letter == '/') name = letter + 1;
  }
  return name;
}

bool ElfObject::defines_at(uint32_t index, const char* name) const {
  return symbols_[index].st_shndx != SHN_UNDEF && same_name(names_ + symbols_[index].st_name, name);
}

const ElfObject::Symbol* ElfObject::definition(const char* name) const {
  if (gnu_hash_ == nullptr) {
    const uint32_t count = old_hash_ != nullptr ? old_hash_[1] : 0;
    for (uint32_t index = 0; index < count; ++index) {
      if (defines_at(index, name)) return symbols_ + index;
    }
    return nullptr;
  }
  // Four words of header, a Bloom filter, the buckets, and then a word for each symbol, odd at a chain's end.
  const uint32_t bucket_count = gnu_hash_[0], first_symbol = gnu_hash_[1], filter_words = gnu_hash_[2];
  if (bucket_count == 0) return nullptr;
  const uint32_t* buckets = gnu_hash_ + 4 + filter_words * (sizeof(ElfW(Addr)) / sizeof(uint32_t));
  uint32_t hash = 5381;
  for (const char* letter = name; *letter != '\0'; ++letter) hash = hash * 33 + static_cast<uint8_t>(*letter);
  for (uint32_t index = buckets[hash % bucket_count]; index != 0; ++index) {
    if (defines_at(index, name)) return symbols_ + index;
    if (buckets[bucket_count + index - first_symbol] % 2 != 0) break;
  }
  return nullptr;
}

bool ElfObject::needs(const ElfObject& other) const {
  for (const auto* entry = dynamic_; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != DT_NEEDED) continue;
    const char* name = names_ + entry->d_un.d_val;
    if (same_name(name, other.soname_) || same_name(name, other.file_name()) || same_name(name, other.path_))
      return true;
  }
  return false;
}

void ElfObject::rebind(const Reference& reference, uintptr_t address) const {
  const auto page_bytes = static_cast<uintptr_t>(getpagesize());
  const auto page_of = [&](uintptr_t inside) { return inside & ~(page_bytes - 1); };
  const auto slot = reinterpret_cast<uintptr_t>(reference.slot);
  bool writable = false, made_read_only = false;
  for (const auto& segment : segments_) {
    const uintptr_t begin = base_ + segment.p_vaddr, end = begin + segment.p_memsz;
    writable |= segment.p_type == PT_LOAD && (segment.p_flags & PF_W) != 0 && slot >= begin && slot < end;
    made_read_only |= segment.p_type == PT_GNU_RELRO && slot >= page_of(begin) && slot < page_of(end);
  }
  // Sanitizers intercept mprotect.
  const auto protect = [&](int access) { return syscall(SYS_mprotect, page_of(slot), page_bytes, access); };
  if (!writable || (made_read_only && protect(PROT_READ | PROT_WRITE) != 0)) return;
  *reference.slot = address + reference.addend;
  if (made_read_only) protect(PROT_READ);
}

}  // namespace fastmon::shim
