// The files in a tar or zip archive, through libarchive. Nothing is written under their names.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "analyzer/read/files/input_file.h"

namespace fastmon {

// `head` is a file's start after gzip and zstd. Also true for xz and bzip2, which may hold a tar.
bool may_be_archive(std::string_view head);

struct ArchiveMember {
  std::string name;  // With its folders.
  int64_t modified_ns = 0;
  std::unique_ptr<ByteStream> content;  // To be read before the visit ends.
};

// Visits the regular files. Returns why the archive ended early, or nothing. Throws InputError if it gives no
// file at all, or more than `most_bytes` are read from its files.
std::string for_each_member(InputFile& input, int64_t most_bytes,
                            const std::function<void(ArchiveMember)>& visit);

}  // namespace fastmon
