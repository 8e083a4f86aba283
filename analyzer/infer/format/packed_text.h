// Bytes as one word of text: a zstd frame in base64, which `base64 -d | zstd -d` undoes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace fastmon {

inline constexpr std::string_view kPackedAlphabet =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=";

std::string pack_text(std::string_view bytes);

// Nothing if it is damaged, or holds more than `most_bytes`.
std::optional<std::string> unpack_text(std::string_view packed, size_t most_bytes = size_t{64} << 20);

}  // namespace fastmon
