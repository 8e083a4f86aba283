// Files as the shim needs them: never inherited by the job's children, and never writable by others.
// After a failure, errno says why.
#pragma once

#include <string>
#include <string_view>

namespace fastmon::shim {

// Whether the folder is there afterwards.
bool make_folders(const std::string& path);

int open_for_append(const std::string& path, int flags);
bool write_all(int descriptor, std::string_view text);

// Empty if it cannot be read.
std::string read_file(const std::string& path);

}  // namespace fastmon::shim
