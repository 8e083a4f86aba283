// Compression, and bytes as one word of text: a zstd frame in base64, which `base64 -d | zstd -d` undoes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace fastmon {

// One zstd frame, with a checksum.
std::string zstd_compress(std::string_view bytes);
std::string pack_text(std::string_view bytes);

// Each gives nothing if it is damaged, or holds more than `most_bytes`.
std::optional<std::string> zstd_decompress(std::string_view frame, size_t most_bytes);
std::optional<std::string> unpack_text(std::string_view packed, size_t most_bytes = size_t{64} << 20);

}  // namespace fastmon
