#include "analyzer/infer/format/packed_text.h"

#include <zstd.h>

#include <memory>
#include <mutex>
#include <new>

#include "analyzer/infer/format/base64.h"

namespace fastmon {

std::string zstd_compress(std::string_view bytes) {
  static std::mutex packing;
  static const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  const std::lock_guard lock(packing);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  const size_t size = ZSTD_compress2(context.get(), frame.data(), frame.size(), bytes.data(), bytes.size());
  // With that much room it fails only for want of memory.
  if (ZSTD_isError(size) != 0) throw std::bad_alloc();
  frame.resize(size);
  return frame;
}

std::optional<std::string> zstd_decompress(std::string_view frame, size_t most_bytes) {
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                                  ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  const unsigned long long size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  // No frame can hold more: its densest block gives 128 KiB for four bytes.
  if (size > most_bytes || size > frame.size() * (ZSTD_BLOCKSIZE_MAX / 4)) return std::nullopt;
  std::string bytes(size, '\0');
  if (ZSTD_decompressDCtx(context.get(), bytes.data(), size, frame.data(), frame.size()) != size)
    return std::nullopt;
  return bytes;
}

std::string pack_text(std::string_view bytes) { return kBase64.encode(zstd_compress(bytes)); }

std::optional<std::string> unpack_text(std::string_view packed, size_t most_bytes) {
  return zstd_decompress(kBase64.decode(packed), most_bytes);
}

}  // namespace fastmon
