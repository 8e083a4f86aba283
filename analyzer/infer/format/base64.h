// Base64 (RFC 4648), in any alphabet.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace fastmon {

class Base64 {
 public:
  constexpr explicit Base64(std::string_view alphabet) : alphabet_(alphabet) {
    digits_.fill(kForeign);
    for (uint8_t digit = 0; digit < kForeign; ++digit) digits_[static_cast<uint8_t>(alphabet[digit])] = digit;
  }

  std::string encode(std::string_view bytes) const;

  // Stops at the first character that is not of the alphabet. Callers have a checksum to tell if that was
  // all.
  std::string decode(std::string_view text) const;

 private:
  static constexpr uint8_t kForeign = 64;

  std::string_view alphabet_;
  std::array<uint8_t, 256> digits_{};
};

inline constexpr Base64 kBase64("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/");

// No log collector that writes JSON escapes any of these.
inline constexpr Base64 kUrlSafeBase64("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_");

}  // namespace fastmon
