// The bytes of a trace, whatever they are stored in.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace fastmon {

class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Fills the buffer; gives fewer bytes only at the end. Damage ends the stream early and does not throw.
  virtual size_t read(char* buffer, size_t size) = 0;

  virtual void skip(int64_t bytes) {
    std::string block(size_t{64} << 10, '\0');
    for (size_t got = 1; bytes > 0 && got > 0; bytes -= static_cast<int64_t>(got))
      got = read(block.data(), static_cast<size_t>(std::min(bytes, std::ssize(block))));
  }

  // Why the stream ended early, such as "its gzip data is cut off". Empty if it did not.
  virtual std::string damage() const { return {}; }
};

class MemoryStream final : public ByteStream {
 public:
  explicit MemoryStream(std::string_view bytes) : rest_(bytes) {}

  size_t read(char* buffer, size_t size) override {
    size = rest_.copy(buffer, size);
    rest_.remove_prefix(size);
    return size;
  }

 private:
  std::string_view rest_;
};

}  // namespace fastmon
