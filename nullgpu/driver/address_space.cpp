#include "nullgpu/driver/address_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "nullgpu/driver/capacity.h"

namespace nullgpu::memory {
namespace {

struct AddressSpace {
  std::mutex mutex;
  std::map<CUdeviceptr, Mapping> mappings;
};

AddressSpace& space() { return immortal<AddressSpace>(); }

size_t page_bytes() { return static_cast<size_t>(getpagesize()); }

char* map_pages(size_t bytes, int protection) {
  void* pages = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  madvise(pages, bytes, MADV_NOHUGEPAGE);
  madvise(pages, bytes, MADV_DONTDUMP);
  return static_cast<char*>(pages);
}

const Mapping* mapping_at(CUdeviceptr address) {
  const auto after = space().mappings.upper_bound(address);
  if (after == space().mappings.begin()) return nullptr;
  const Mapping& mapping = std::prev(after)->second;
  return address - mapping.base < mapping.bytes ? &mapping : nullptr;
}

// A part of a range that lies in one mapping.
struct Piece {
  const Mapping& mapping;
  CUdeviceptr address;
  size_t offset;  // In the range.
  size_t bytes;

  bool on_device() const { return mapping.block->kind == Activity::Memory::kDevice; }

  // Null where nothing was ever written.
  char* contents() const {
    if (!on_device()) return reinterpret_cast<char*>(address);
    return mapping.block->contents != nullptr ? mapping.block->contents + (address - mapping.base) : nullptr;
  }
};

// Returns how many bytes from the start of the range are mapped.
template <class Visit>
size_t for_each_piece(CUdeviceptr address, size_t bytes, const Visit& visit) {
  const std::lock_guard lock(space().mutex);
  size_t offset = 0;
  while (offset < bytes) {
    const Mapping* mapping = mapping_at(address + offset);
    if (mapping == nullptr) break;
    const size_t length = std::min<size_t>(bytes - offset, mapping->base + mapping->bytes - address - offset);
    visit(Piece{*mapping, address + offset, offset, length});
    offset += length;
  }
  return offset;
}

bool is_zero(const char* data, size_t bytes) {
  return bytes == 0 || (data[0] == 0 && std::memcmp(data, data + 1, bytes - 1) == 0);
}

// Reading first keeps untouched pages from becoming resident.
void zero(char* data, size_t bytes) {
  if (!is_zero(data, bytes)) std::memset(data, 0, bytes);
}

void clear_piece(const Piece& piece) {
  char* data = piece.contents();
  if (data == nullptr) return;
  if (!piece.on_device() || piece.bytes < 16 * page_bytes()) return zero(data, piece.bytes);
  const size_t head =
      round_up(reinterpret_cast<uintptr_t>(data), page_bytes()) - reinterpret_cast<uintptr_t>(data);
  const size_t whole_pages = (piece.bytes - head) / page_bytes() * page_bytes();
  zero(data, head);
  madvise(data + head, whole_pages, MADV_DONTNEED);
  zero(data + head + whole_pages, piece.bytes - head - whole_pages);
}

}  // namespace

Block::Block(Activity::Memory kind, CUdevice device, size_t bytes, size_t charged_bytes)
    : kind(kind), device(device), bytes(bytes), charged_bytes(charged_bytes) {
  charge(device, charged_bytes);
}

Block::~Block() {
  if (contents != nullptr) munmap(contents, bytes);
  refund(device, charged_bytes);
}

CUdeviceptr reserve(size_t bytes, size_t alignment, bool host_accessible) {
  require(bytes < size_t{1} << 47, CUDA_ERROR_OUT_OF_MEMORY);
  bytes = round_up(bytes, page_bytes());
  const size_t slack = std::max(alignment, page_bytes()) - page_bytes();
  char* pages = map_pages(bytes + slack, host_accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
  const auto start = reinterpret_cast<CUdeviceptr>(pages);
  const size_t head = round_up(start, std::max<size_t>(alignment, 1)) - start;
  if (head > 0) munmap(pages, head);
  if (slack > head) munmap(pages + head + bytes, slack - head);
  return start + head;
}

void unreserve(CUdeviceptr base, size_t bytes) { munmap(reinterpret_cast<void*>(base), bytes); }

bool map(Mapping mapping) {
  const std::lock_guard lock(space().mutex);
  const CUdeviceptr base = mapping.base;
  const auto next = space().mappings.lower_bound(base);
  if (mapping_at(base) != nullptr || (next != space().mappings.end() && next->first < base + mapping.bytes)) {
    return false;
  }
  space().mappings.emplace(base, std::move(mapping));
  return true;
}

Mapping unmap(CUdeviceptr base, Mapping::Origin origin) {
  const std::lock_guard lock(space().mutex);
  const auto found = space().mappings.find(base);
  require_valid(found != space().mappings.end() && found->second.origin == origin);
  return std::move(space().mappings.extract(found).mapped());
}

std::optional<Mapping> find(CUdeviceptr address) {
  const std::lock_guard lock(space().mutex);
  const Mapping* mapping = mapping_at(address);
  return mapping != nullptr ? std::optional(*mapping) : std::nullopt;
}

Activity::Memory classify(CUdeviceptr address, size_t bytes) {
  auto kind = Activity::Memory::kPageable;
  if (for_each_piece(address, bytes, [&](const Piece& piece) { kind = piece.mapping.block->kind; }) ==
      bytes) {
    return kind;
  }
  require_valid(kind != Activity::Memory::kDevice);
  return Activity::Memory::kPageable;
}

bool read(void* destination, CUdeviceptr source, size_t bytes) {
  auto* out = static_cast<char*>(destination);
  bool found_data = false;
  const size_t mapped = for_each_piece(source, bytes, [&](const Piece& piece) {
    const char* data = piece.contents();
    if (data == nullptr || is_zero(data, piece.bytes)) {
      std::memset(out + piece.offset, 0, piece.bytes);
    } else {
      std::memmove(out + piece.offset, data, piece.bytes);
      found_data = true;
    }
  });
  std::memset(out + mapped, 0, bytes - mapped);
  return found_data;
}

void write(CUdeviceptr destination, const void* source, size_t bytes) {
  for_each_piece(destination, bytes, [&](const Piece& piece) {
    const char* data = static_cast<const char*>(source) + piece.offset;
    if (is_zero(data, piece.bytes)) return clear_piece(piece);
    Block& block = *piece.mapping.block;
    if (piece.contents() == nullptr) block.contents = map_pages(block.bytes, PROT_READ | PROT_WRITE);
    std::memmove(piece.contents(), data, piece.bytes);
  });
}

void copy(CUdeviceptr destination, CUdeviceptr source, size_t bytes) {
  std::vector<char> data;  // Stays empty for a source of zeros, which is the usual one.
  for_each_piece(source, bytes, [&](const Piece& piece) {
    if (piece.contents() == nullptr || is_zero(piece.contents(), piece.bytes)) return;
    data.resize(bytes);
    std::memcpy(data.data() + piece.offset, piece.contents(), piece.bytes);
  });
  data.empty() ? clear(destination, bytes) : write(destination, data.data(), bytes);
}

void clear(CUdeviceptr destination, size_t bytes) { for_each_piece(destination, bytes, clear_piece); }

}  // namespace nullgpu::memory
