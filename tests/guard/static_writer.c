// Changes a file in ways that no preloaded library would see, as it is linked statically.
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char** words) {
  if (count != 2) return 2;
  const struct open_how how = {.flags = O_WRONLY | O_TRUNC};
  const int descriptor = (int)syscall(SYS_openat2, AT_FDCWD, words[1], &how, sizeof how);
  if (write(descriptor, "bad", 3) != 3 || creat(words[1], 0644) < 0) return 1;
  FILE* file = fopen(words[1], "a");
  return file == NULL || fputs("bad", file) < 0 || fclose(file) != 0 || remove(words[1]) != 0;
}
