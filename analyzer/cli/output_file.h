// A file that appears whole or not at all, and replaces another only when told to.
#pragma once

#include <cstdio>
#include <functional>
#include <string>
#include <vector>

namespace fastmon {

struct OutputFile {
  std::string path;  // "-" is stdout.
  bool replace = false;
};

// Throws where write_whole() is bound to fail, so that nobody waits for the traces to be read first.
// Throws too for a file that is among the `inputs` or holds a run, whatever name or link leads to it.
void check_output(const OutputFile& output, const std::vector<std::string>& inputs);

// A file that it replaces keeps its mode, owner and access list.
// Throws, and leaves what was at the path as it was, if `write` throws or the file cannot be written.
void write_whole(const OutputFile& output, const std::function<void(std::FILE*)>& write);

}  // namespace fastmon
