// Opens each library in turn: privately, for all to see if its path follows a plus sign, or deep-bound if it
// follows a caret.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

int main(int count, char** paths) {
  for (int i = 1; i < count; ++i) {
    const int flag = paths[i][0] == '+' ? RTLD_GLOBAL : paths[i][0] == '^' ? RTLD_DEEPBIND : 0;
    if (dlopen(paths[i] + (flag != 0), RTLD_LAZY | flag) == NULL) return 1;
  }
  return 0;
}
