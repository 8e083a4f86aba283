#include "analyzer/read/files/find_traces.h"

#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "analyzer/read/fastmon/saved_logs.h"
#include "analyzer/read/input_error.h"
#include "analyzer/read/limits.h"
#include "analyzer/read/vitals/tail_reader.h"

namespace fastmon {
namespace {

std::vector<std::string> expand(const std::string& pattern) {
  std::error_code error;
  if (std::filesystem::exists(pattern, error)) return {pattern};
  glob_t matches{};
  glob(pattern.c_str(), GLOB_BRACE | GLOB_TILDE, nullptr, &matches);
  std::vector<std::string> paths(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  globfree(&matches);
  if (!paths.empty()) return paths;
  if (error) throw InputError(pattern + " cannot be opened: " + error.message() + ".");
  throw InputError(pattern.find_first_of("*?[") == pattern.npos ? pattern + ": no such file or folder."
                                                                : "No file matches " + pattern + ".");
}

class Finder {
 public:
  explicit Finder(size_t most) : most_(most) {}

  void add(const std::string& path) {
    std::error_code error;
    if (std::filesystem::is_directory(path, error)) {
      add_folder(path, 0);
    } else {
      add_file(path);
    }
  }

  FoundTraces found;
  SavedLogs logs;

 private:
  bool has_enough() const { return found.traces.size() + logs_found_ >= most_; }

  bool first_visit(const std::string& path) {
    struct stat status = {};
    return stat(path.c_str(), &status) != 0 || visited_.emplace(status.st_dev, status.st_ino).second;
  }

  void add_file(const std::string& path) {
    if (has_enough() || is_tail_file(path) || !first_visit(path)) return;
    try {
      found.traces.push_back(identify_trace(path));
    } catch (const InputError& error) {
      if (logs.scan(path)) {
        ++logs_found_;
      } else {
        found.skipped.push_back({path, error.what()});
      }
    }
  }

  void add_folder(const std::string& folder, int depth) {
    if (has_enough() || !first_visit(folder)) return;
    std::vector<std::string> files, folders;
    std::error_code error, ignored;
    for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
         entry.increment(error)) {
      if (entry->path().filename().string().starts_with('.') || is_tail_file(entry->path())) continue;
      if (++entries_ > limits::kFiles) {
        throw InputError(folder + " leads to more than " + std::to_string(limits::kFiles) +
                         " files, the limit for one report. Name the run's own folder.");
      }
      (entry->is_directory(ignored) ? folders : files).push_back(entry->path());
    }
    if (error) found.skipped.push_back({folder, "it cannot be listed: " + error.message()});
    std::ranges::sort(files);
    std::ranges::sort(folders);

    const size_t before = found.traces.size();
    for (const std::string& file : files) add_file(file);
    if (found.traces.size() > before || depth == limits::kFolderDepth) return;
    for (const std::string& subfolder : folders) add_folder(subfolder, depth + 1);
  }

  std::set<std::pair<dev_t, ino_t>> visited_;
  size_t most_, entries_ = 0, logs_found_ = 0;
};

}  // namespace

FoundTraces find_traces(const std::vector<std::string>& paths, size_t most) {
  Finder finder(most);
  for (const std::string& pattern : paths) {
    for (const std::string& path : expand(pattern)) finder.add(path);
  }
  finder.logs.add_traces(finder.found);
  return std::move(finder.found);
}

}  // namespace fastmon
