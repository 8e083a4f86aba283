// How a program reaches NVIDIA's libraries, read from its file. The program is never run.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fastmon {

enum class Reach : uint8_t {
  kAbsent,
  kShared,
  kAtRunTime,  // Its file or its functions are named, as for dlopen.
  kStatic,
};

struct Linkage {
  std::string path;
  bool interpreted = false;  // Python or a script, whose libraries show only as it runs.
  bool preloadable = true;   // Not so if it is fully static or set-user-ID.
  bool pytorch = false;
  bool nccl_takes_plugins = false;
  Reach driver = Reach::kAbsent, cublas = Reach::kAbsent, cudnn = Reach::kAbsent, nccl = Reach::kAbsent;
  std::vector<std::string> libraries;  // The paths of those that the loader finds.
  std::vector<std::string> missing;    // The names of those that it does not.
};

// Looks on PATH for a name that is no file here. Throws InputError for what is no program.
Linkage read_linkage(const std::string& program);

}  // namespace fastmon
