// Says what a file is that fastmon cannot read, and what to do with it.
#pragma once

#include <string>

#include "analyzer/read/files/input_file.h"

namespace fastmon {

// A sentence that begins with "it", and has no full stop at its end.
std::string explain_foreign(const InputFile& input, const std::string& path);

// PyTorch saves into zip archives, which are not worth a search for traces.
bool is_torch_checkpoint(std::string_view head);

}  // namespace fastmon
