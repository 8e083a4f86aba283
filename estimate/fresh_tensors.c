// Makes a value that no kernel has computed read as zero, and not as what an earlier tensor left there.
//
// PyTorch reuses blocks unseen by the driver. Token ids read back as a loss overflow math.exp, and read as
// GradScaler's flag they skip every update.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

struct Device {
  int8_t type, index;
};

typedef void Report(void* block, int64_t bytes, size_t allocated, size_t reserved, struct Device device);
typedef void Forget(void* address, size_t bytes);

#define REPORT_NAME "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

enum { kCuda = 1, kLargestValue = 4096 };  // Scripts branch on scalars and short lists.

// c10::reportMemoryUsageToProfiler, which the allocator calls for each block.
__attribute__((visibility("default"))) Report report __asm__(REPORT_NAME);

void report(void* block, int64_t bytes, size_t allocated, size_t reserved, struct Device device) {
  static _Atomic(Report*) real;
  static _Atomic(Forget*) forget;
  if (real == NULL) {
    void* c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
    forget = (Forget*)dlsym(RTLD_DEFAULT, "nullgpu_forget");
    real = (Report*)dlsym(c10 != NULL ? c10 : RTLD_NEXT, REPORT_NAME);
  }
  if (device.type == kCuda && bytes > 0 && bytes <= kLargestValue && forget != NULL)
    forget(block, (size_t)bytes);
  if (real != NULL) real(block, bytes, allocated, reserved, device);
}
