#include "analyzer/guard/places.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

namespace fastmon {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCacheVariables[] = {"XDG_CACHE_HOME",       "HF_HOME",
                                           "HF_HUB_CACHE",         "HF_DATASETS_CACHE",
                                           "TORCH_HOME",           "TORCHINDUCTOR_CACHE_DIR",
                                           "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR",
                                           "CUDA_CACHE_PATH",      "PYTHONPYCACHEPREFIX"};

bool is_any_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

std::string real_path(const fs::path& path) {
  std::error_code error;
  std::string real = fs::weakly_canonical(fs::absolute(path, error), error);
  if (real.ends_with('/')) real.pop_back();
  return real;
}

}  // namespace

FilePlaces::FilePlaces(const std::vector<std::string>& command, const std::string& scratch) {
  const auto add_variable = [&](const char* name, FilePlace place) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') add(value, place);
  };
  for (const char* folder : {"/tmp", "/var/tmp"}) add(folder, FilePlace::kTemporary);
  for (const char* name : {"TMPDIR", "TEMP", "TMP"}) add_variable(name, FilePlace::kTemporary);
  for (const char* folder : {"/dev/shm", "/proc", "/sys"}) add(folder, FilePlace::kCache);
  for (const char* name : kCacheVariables) add_variable(name, FilePlace::kCache);
  if (const char* home = std::getenv("HOME")) {
    add(fs::path(home) / ".cache", FilePlace::kCache);  // It is often a link to a larger disk.
    add(home, FilePlace::kUser);
  }
  add(scratch, FilePlace::kCache);
  add(scratch + "/tmp", FilePlace::kTemporary);

  add_project(".");
  for (const fs::path word : command) {
    std::error_code error;
    const bool script = word == command.front() || is_any_of(word.extension().native(), {".py", ".sh"});
    if (script && fs::is_regular_file(word, error)) add_project(fs::path(real_path(word)).parent_path());
  }
}

void FilePlaces::add(const std::string& folder, FilePlace place) { folders_[real_path(folder)] = place; }

// The whole checkout, where the folder is part of one.
void FilePlaces::add_project(const std::string& folder) {
  fs::path root = real_path(folder);
  add(folder, FilePlace::kUser);
  projects_.push_back(root);
  for (std::error_code error; root.has_relative_path(); root = root.parent_path()) {
    if (fs::exists(root / ".git", error)) return add(root, FilePlace::kUser);
  }
}

FilePlace FilePlaces::of(const std::string& path) const {
  const auto holds = [&](const std::string& project) { return is_within(project, path); };
  if (std::ranges::any_of(projects_, holds)) return FilePlace::kUser;
  for (std::string_view folder = path; folder.find('/') != std::string_view::npos;) {
    if (const auto known = folders_.find(folder); known != folders_.end()) return known->second;
    const size_t slash = folder.rfind('/');
    if (is_any_of(folder.substr(slash + 1), {"__pycache__", ".cache", ".triton", ".nv"}))
      return FilePlace::kCache;
    folder = folder.substr(0, slash);
  }
  return FilePlace::kUser;
}

bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

bool is_named_like_checkpoint(const std::string& path) {
  fs::path name = fs::path(path).filename();
  if (is_any_of(name.extension().native(), {".tmp", ".part", ".tar"})) name = name.stem();
  const std::string extension = name.extension(), stem = name.stem();
  if (is_any_of(extension, {".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".gguf", ".onnx"}))
    return true;
  const auto in_stem = [&](const char* word) { return stem.find(word) != std::string::npos; };
  return is_any_of(extension, {".bin", ".pkl", ".npz", ".h5", ".msgpack"}) &&
         std::ranges::any_of(std::initializer_list<const char*>{"model", "weights", "checkpoint", "ckpt"},
                             in_stem);
}

}  // namespace fastmon
