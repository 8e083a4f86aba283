// Slurm's short form for a list of hosts.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fastmon {

// The first `most` names in a list such as "rack[1-2]-n[08-11,20],spare".
std::vector<std::string> expand_host_list(std::string_view list, size_t most);

}  // namespace fastmon
