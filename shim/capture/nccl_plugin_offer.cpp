// NCCL loads one profiler plugin, so the shim offers itself only where NCCL would find none.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "fastmon/environment.h"
#include "shim/capture/handle_lookups.h"
#include "shim/capture/hook.h"
#include "shim/capture/nccl_plugin.h"
#include "shim/write/files.h"

namespace fastmon::shim {
namespace {

constexpr const char* kVariable = "NCCL_PROFILER_PLUGIN";

struct Survey {
  bool links_nccl = false;
  std::set<std::string> folders;  // Where a dlopen from any loaded object would look.
};

void add_folders(void* library, std::set<std::string>& folders) {
  Dl_serinfo size{};
  if (dlinfo(library, RTLD_DI_SERINFOSIZE, &size) != 0) return;
  std::vector<Dl_serinfo> search(size.dls_size / sizeof size + 1, size);
  if (dlinfo(library, RTLD_DI_SERINFO, search.data()) != 0) return;
  const Dl_serpath* paths = search[0].dls_serpath;
  for (unsigned i = 0; i < size.dls_cnt; ++i) folders.insert(paths[i].dls_name);
}

Survey survey_objects() {
  Survey survey;
  for (const LoadedObject& object : loaded_objects()) {
    if (object.path.substr(object.path.rfind('/') + 1).starts_with("libnccl")) continue;
    void* library = dlopen(object.path.empty() ? nullptr : object.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    const void* collective = object.path.empty() ? nullptr : dlsym(library, "ncclAllReduce");
    survey.links_nccl = collective != nullptr && !is_in_shim(collective);
    add_folders(library, survey.folders);
    dlclose(library);
    if (survey.links_nccl) break;
  }
  return survey;
}

// The variable's value as NCCL reads it: from the environment, or else from its configuration files.
std::string nccl_setting(const std::string& name) {
  if (std::string value = environment(name.c_str()); !value.empty()) return value;
  for (const std::string& path :
       {environment("NCCL_CONF_FILE"), environment("HOME") + "/.nccl.conf", std::string("/etc/nccl.conf")}) {
    const std::string text = "\n" + read_file(path), key = "\n" + name + "=";
    const size_t at = text.find(key);
    if (at == std::string::npos) continue;
    return text.substr(at + key.size(), text.find('\n', at + 1) - at - key.size());
  }
  return {};
}

std::vector<std::string> files_named(const std::string& name, const Survey& survey) {
  std::vector<std::string> files;
  if (name.find('/') != std::string::npos) return {name};
  for (const std::string& folder : survey.folders) {
    std::string path = std::string(folder).append("/").append(name);
    if (access(path.c_str(), R_OK) == 0) files.push_back(std::move(path));
  }
  return files;
}

bool has_default_plugin(const Survey& survey) {
  constexpr const char* kName = "libnccl-profiler.so";
  if (!files_named(kName, survey).empty()) return true;
  // For the loader's cache. A library that is there but not loaded gives neither a handle nor an error.
  void* library = dlopen(kName, RTLD_LAZY | RTLD_NOLOAD);
  if (library != nullptr) dlclose(library);
  return library != nullptr || dlerror() == nullptr;
}

// Without a profiler plugin, NCCL takes the one that its network plugin may hold.
bool network_plugin_profiles(const Survey& survey) {
  const std::string chosen = nccl_setting("NCCL_NET_PLUGIN");
  std::vector<std::string> names{"libnccl-net.so"};
  for (size_t at = 0; at < chosen.size();) {
    const std::string name = chosen.substr(at, chosen.find(',', at) - at);
    names.insert(names.end(), {name, "libnccl-net-" + name + ".so"});
    at += name.size() + 1;
  }
  return std::ranges::any_of(names, [&](const std::string& name) {
    return std::ranges::any_of(files_named(name, survey), [](const std::string& path) {
      return read_file(path).find("ncclProfiler_v") != std::string::npos;
    });
  });
}

// setenv may free the list while another thread reads it. This leaves the old list as it is.
void add_to_environment(const std::string& entry) {
  size_t count = 0;
  while (environ != nullptr && environ[count] != nullptr) ++count;
  char** list = new char* [count + 2] { std::strcpy(new char[entry.size() + 1], entry.c_str()) };
  std::copy_n(environ, count, list + 1);
  __atomic_store_n(&environ, list, __ATOMIC_RELEASE);
}

}  // namespace

void offer_nccl_plugin(const char* own_path) {
  if (own_path == nullptr || std::getenv(kVariable) != nullptr) return;
  const Survey survey = survey_objects();
  const bool wanted = !survey.links_nccl && nccl_setting(kVariable).empty() && !has_default_plugin(survey) &&
                      !network_plugin_profiles(survey);
  if (wanted) add_to_environment(std::string(kVariable) + "=" + own_path);
  dlerror();
}

}  // namespace fastmon::shim
