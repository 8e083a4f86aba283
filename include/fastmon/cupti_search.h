// Where to look for CUPTI. The shim searches inside a job, and `fastmon doctor` the same way outside one.
#pragma once

#include <glob.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "fastmon/environment.h"

namespace fastmon {

// The folders in which pip puts NVIDIA's CUPTI, in the environment with this root.
inline std::vector<std::string> cupti_folders_from_pip(const std::string& prefix) {
  std::vector<std::string> folders;
  for (const char* package : {"cu13", "cuda_cupti"}) {
    glob_t found{};
    const std::string pattern = prefix + "/lib*/python3*/*-packages/nvidia/" + package + "/lib/";
    if (glob(pattern.c_str(), 0, nullptr, &found) == 0)
      folders.insert(folders.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
  }
  return folders;
}

// Paths to try, best first: a copy of CUPTI must match the CUDA that the job was built for. `libraries` are
// the paths of those that the job has loaded, the shim among them.
inline std::vector<std::string> cupti_candidates(const std::vector<std::string>& libraries) {
  if (std::string chosen = environment("FASTMON_CUPTI"); !chosen.empty()) return {std::move(chosen)};

  const std::string toolkit = environment("CUDA_HOME", "/usr/local/cuda");
  std::vector<std::string> folders = {"", toolkit + "/extras/CUPTI/lib64/", toolkit + "/lib64/"};
  std::vector<std::string> sonames = {"libcupti.so.13", "libcupti.so.12", "libcupti.so.11.8"};
  std::vector<std::string> candidates;
  for (const std::string& path : libraries) {
    const size_t file = path.rfind('/') + 1;
    const std::string folder = path.substr(0, file), name = path.substr(file);
    // A second copy beside the job's own would fight it for the driver.
    if (name.starts_with("libcupti")) return {path};
    if (char shim[PATH_MAX]; name == "libfastmon.so" && realpath(path.c_str(), shim) != nullptr) {
      const std::string prefix(shim, std::string_view(shim).rfind('/'));
      std::ranges::copy(cupti_folders_from_pip(prefix + "/.."), std::back_inserter(folders));
    }
    if (!name.starts_with("libcudart.so.") && !name.starts_with("libcublas.so.")) continue;
    const std::string soname = "libcupti" + name.substr(name.find(".so."), std::size(".so.13") - 1);
    std::ranges::stable_partition(sonames, [&](const std::string& each) { return each == soname; });
    for (const char* place : {"", "../../cuda_cupti/lib/", "../extras/CUPTI/lib64/"}) {
      candidates.push_back(std::string(folder).append(place).append(soname));
    }
  }
  for (const std::string& soname : sonames) {
    for (const std::string& folder : folders) candidates.push_back(folder + soname);
  }
  return candidates;
}

}  // namespace fastmon
