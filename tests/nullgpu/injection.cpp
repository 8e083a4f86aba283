// An injection library that reports, in a variable, each time that it runs and what CUDA told it then.
#include <cuda.h>

#include <cstdlib>
#include <string>

extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
  const char* earlier = std::getenv("INJECTION_SAW");
  const std::string seen = (earlier != nullptr ? earlier : "") + std::to_string(cuInit(0)) + ";";
  setenv("INJECTION_SAW", seen.c_str(), 1);
  return 1;
}
