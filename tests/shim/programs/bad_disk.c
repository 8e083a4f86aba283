// Makes the trace folder a disk that is full, slow or never answers, for whichever thread touches it. It goes
// bad when the file `full`, `slow` or `stalled` appears in the working folder.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int refuses(const char* path) {
  if (strstr(path, "/fastmon-traces") == NULL) return 0;
  while (access("stalled", F_OK) == 0) usleep(100000);
  if (access("slow", F_OK) == 0) usleep(400000);
  errno = access("full", F_OK) == 0 ? ENOSPC : 0;
  return errno;
}

static int refuses_descriptor(int descriptor) {
  char link[64], path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && refuses(path);
}

#pragma GCC visibility push(default)

int mkdir(const char* path, mode_t mode) { return refuses(path) ? -1 : mkdirat(AT_FDCWD, path, mode); }

int unlink(const char* path) { return refuses(path) ? -1 : unlinkat(AT_FDCWD, path, 0); }

ssize_t write(int descriptor, const void* bytes, size_t count) {
  return refuses_descriptor(descriptor) ? -1 : syscall(SYS_write, descriptor, bytes, count);
}

ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  return refuses_descriptor(descriptor) ? -1 : syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}
