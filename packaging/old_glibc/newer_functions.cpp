// What fastmon and GCC 12's own libraries take from a glibc newer than 2.28. Each binary holds a hidden copy.
#include <link.h>
#include <pthread.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <ctime>

// The start of glibc's dl_find_object on x86-64 and AArch64. The unwinder reads only the last member.
struct FoundObject {
  uint64_t flags;
  void *map_start, *map_end, *map;
  void* unwind_table;
};

namespace {

struct Search {
  uintptr_t address;
  FoundObject* found;
};

int look_in(dl_phdr_info* object, size_t, void* data) {
  const auto& [address, found] = *static_cast<Search*>(data);
  bool holds = false;
  found->unwind_table = nullptr;
  for (const auto* part = object->dlpi_phdr; part != object->dlpi_phdr + object->dlpi_phnum; ++part) {
    const uintptr_t start = object->dlpi_addr + part->p_vaddr;
    holds = holds || (part->p_type == PT_LOAD && address - start < part->p_memsz);
    if (part->p_type == PT_GNU_EH_FRAME) found->unwind_table = reinterpret_cast<void*>(start);
  }
  return holds ? 1 : 0;
}

}  // namespace

// The labels keep these apart from the declarations in the newer headers.
char single_threaded __asm__("__libc_single_threaded") = 0;
int find_object(void* address, FoundObject* found) __asm__("_dl_find_object");
pid_t thread_id() __asm__("gettid");
uint32_t random_number() __asm__("arc4random");
int wait_on_clock(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                  const timespec* deadline) __asm__("pthread_cond_clockwait");

int find_object(void* address, FoundObject* found) {
  Search search{reinterpret_cast<uintptr_t>(address), found};
  return dl_iterate_phdr(look_in, &search) == 1 ? 0 : -1;
}

pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

uint32_t random_number() {
  uint32_t number = 0;
  return getrandom(&number, sizeof number, 0) > 0 ? number : static_cast<uint32_t>(std::clock());
}

// The C++ library checks its own clock again when this returns.
int wait_on_clock(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                  const timespec* deadline) {
  constexpr long kSecondNs = 1'000'000'000;
  timespec now{}, end{};
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &end);
  const long nanoseconds = end.tv_nsec + deadline->tv_nsec - now.tv_nsec + kSecondNs;
  end.tv_sec += deadline->tv_sec - now.tv_sec + nanoseconds / kSecondNs - 1;
  end.tv_nsec = nanoseconds % kSecondNs;
  return pthread_cond_timedwait(condition, mutex, &end);
}
