#include "analyzer/infer/format/packed_text.h"

#include <zstd.h>

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>

namespace fastmon {
namespace {

constexpr uint8_t kPadding = 64, kForeign = 255;

constexpr auto kDigits = [] {
  std::array<uint8_t, 256> digits{};
  digits.fill(kForeign);
  for (size_t digit = 0; digit < kPackedAlphabet.size(); ++digit)
    digits[static_cast<uint8_t>(kPackedAlphabet[digit])] = static_cast<uint8_t>(digit);
  return digits;
}();

std::string to_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, kPackedAlphabet[kPadding]);
  char* next = text.data();
  uint32_t bits = 0;
  int held = 0;
  for (const char byte : bytes) {
    bits = bits << 8 | static_cast<uint8_t>(byte);
    for (held += 8; held >= 6; held -= 6) *next++ = kPackedAlphabet[bits >> (held - 6) & 63];
  }
  if (held > 0) *next = kPackedAlphabet[bits << (6 - held) & 63];
  return text;
}

// As far as it is base64. The frame's checksum tells whether that was all.
std::string from_base64(std::string_view text) {
  std::string bytes(text.size() * 3 / 4, '\0');
  char* next = bytes.data();
  uint32_t bits = 0;
  int held = 0;
  for (const char letter : text) {
    const uint8_t digit = kDigits[static_cast<uint8_t>(letter)];
    if (digit >= kPadding) break;
    bits = bits << 6 | digit;
    if ((held += 6) >= 8) *next++ = static_cast<char>(bits >> (held -= 8));
  }
  bytes.resize(static_cast<size_t>(next - bytes.data()));
  return bytes;
}

}  // namespace

std::string pack_text(std::string_view bytes) {
  static std::mutex packing;
  static const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  const std::lock_guard lock(packing);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  const size_t size = ZSTD_compress2(context.get(), frame.data(), frame.size(), bytes.data(), bytes.size());
  // With that much room it fails only for want of memory.
  if (ZSTD_isError(size) != 0) throw std::bad_alloc();
  return to_base64({frame.data(), size});
}

std::optional<std::string> unpack_text(std::string_view packed, size_t most_bytes) {
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                                  ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  const std::string frame = from_base64(packed);
  const unsigned long long size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  // No frame can hold more: its densest block gives 128 KiB for four bytes.
  if (size > most_bytes || size > frame.size() * (ZSTD_BLOCKSIZE_MAX / 4)) return std::nullopt;
  std::string bytes(size, '\0');
  if (ZSTD_decompressDCtx(context.get(), bytes.data(), size, frame.data(), frame.size()) != size)
    return std::nullopt;
  return bytes;
}

}  // namespace fastmon
