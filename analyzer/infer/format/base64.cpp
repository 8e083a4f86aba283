#include "analyzer/infer/format/base64.h"

namespace fastmon {

std::string Base64::encode(std::string_view bytes) const {
  std::string text((bytes.size() + 2) / 3 * 4, '=');
  const char* const letters = alphabet_.data();
  char* next = text.data();
  uint32_t bits = 0;
  int held = 0;
  for (const char byte : bytes) {
    bits = bits << 8 | static_cast<uint8_t>(byte);
    for (held += 8; held >= 6; held -= 6) *next++ = letters[bits >> (held - 6) & 63];
  }
  if (held > 0) *next = letters[bits << (6 - held) & 63];
  return text;
}

std::string Base64::decode(std::string_view text) const {
  std::string bytes(text.size() * 3 / 4, '\0');
  char* next = bytes.data();
  uint32_t bits = 0;
  int held = 0;
  for (const char letter : text) {
    const uint8_t digit = digits_[static_cast<uint8_t>(letter)];
    if (digit == kForeign) break;
    bits = bits << 6 | digit;
    if ((held += 6) >= 8) *next++ = static_cast<char>(bits >> (held -= 8));
  }
  bytes.resize(static_cast<size_t>(next - bytes.data()));
  return bytes;
}

}  // namespace fastmon
