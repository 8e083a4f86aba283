// Tells from a path whether the file there is the user's to keep.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace fastmon {

enum class FilePlace : uint8_t { kUser, kTemporary, kCache };

class FilePlaces {
 public:
  FilePlaces(const std::vector<std::string>& command, const std::string& scratch);

  // The innermost known folder decides, so a project under /tmp is the user's and its __pycache__ is not.
  FilePlace of(const std::string& path) const;

 private:
  void add(const std::string& folder, FilePlace place);
  void add_project(const std::string& folder);

  std::map<std::string, FilePlace, std::less<>> folders_;
  std::vector<std::string> projects_;
};

bool is_within(std::string_view path, std::string_view folder);

bool is_named_like_checkpoint(const std::string& path);

}  // namespace fastmon
