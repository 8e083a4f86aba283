// Reports the command's allocations to the thread's HeapLimit. The other forms of new and delete call these.
#include <malloc.h>

#include <cstdlib>

#include "analyzer/read/heap_limit.h"

[[gnu::noinline]] void* operator new(size_t bytes) {
  fastmon::HeapLimit* limit = fastmon::HeapLimit::current();
  if (limit != nullptr) limit->require(bytes);
  void* block = std::malloc(bytes > 0 ? bytes : 1);
  if (block == nullptr) throw std::bad_alloc();
  if (limit != nullptr) limit->take(malloc_usable_size(block));
  return block;
}

[[gnu::noinline]] void operator delete(void* block) noexcept {
  if (fastmon::HeapLimit* limit = fastmon::HeapLimit::current()) limit->give_back(malloc_usable_size(block));
  std::free(block);
}

void operator delete(void* block, size_t /*bytes*/) noexcept { operator delete(block); }
