// Opens a file and undoes its compression, which is told from the content and never from the name.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "analyzer/read/byte_stream.h"

namespace fastmon {

class InputFile final : public ByteStream {
 public:
  static constexpr size_t kHeadBytes = 64 << 10;

  // Throws InputError. `bytes_read` grows by what is taken from the disk.
  explicit InputFile(const std::string& path, std::atomic<int64_t>* bytes_read = nullptr);
  explicit InputFile(std::unique_ptr<ByteStream> stored);

  // The first bytes, which read() gives too.
  std::string_view head() const { return head_; }
  bool compressed() const { return compressed_; }

  // Throws InputError past the size limit.
  size_t read(char* buffer, size_t size) override;
  void skip(int64_t bytes) override;
  std::string damage() const override { return rest_->damage(); }

 private:
  std::string head_;
  std::unique_ptr<ByteStream> rest_;
  int64_t position_ = 0;
  bool compressed_ = false;
};

}  // namespace fastmon
