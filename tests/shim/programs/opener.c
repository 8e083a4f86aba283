// Opens each library in turn: privately, or for all to see if its path follows a plus sign.
#include <dlfcn.h>
#include <stddef.h>

int main(int count, char** paths) {
  for (int i = 1; i < count; ++i) {
    const int global = paths[i][0] == '+';
    if (dlopen(paths[i] + global, RTLD_LAZY | (global ? RTLD_GLOBAL : RTLD_LOCAL)) == NULL) return 1;
  }
  return 0;
}
