// Opens a file and undoes its compression, which is told from the content and never from the name.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "analyzer/read/byte_stream.h"
#include "analyzer/read/limits.h"

namespace fastmon {

inline constexpr std::string_view kSqliteMagic = "SQLite format 3";

// With gzip or zstd.
bool is_compressed(std::string_view head);

// "-" is stdin. Throws InputError. `bytes_read` grows by what is taken from the disk.
std::unique_ptr<ByteStream> open_on_disk(const std::string& path, std::atomic<int64_t>* bytes_read = nullptr);

class InputFile final : public ByteStream {
 public:
  static constexpr size_t kHeadBytes = 64 << 10;

  // Each throws InputError. `allowance` bounds what compressed content may unpack to.
  explicit InputFile(const std::string& path) : InputFile(open_on_disk(path)) {}
  explicit InputFile(std::unique_ptr<ByteStream> stored, int64_t allowance = limits::kFileBytes);

  // Leaves it compressed.
  static InputFile as_stored(std::unique_ptr<ByteStream> stored);

  // The first bytes, which read() gives too.
  std::string_view head() const { return head_; }
  bool compressed() const { return compressed_; }
  int64_t allowance() const { return allowance_; }
  int64_t position() const { return position_; }

  // Throws InputError past a limit on size.
  size_t read(char* buffer, size_t size) override;
  void skip(int64_t bytes) override;
  std::string damage() const override { return rest_->damage(); }

 private:
  InputFile() = default;

  void read_head();

  std::string head_;
  std::unique_ptr<ByteStream> rest_;
  int64_t position_ = 0, allowance_ = limits::kFileBytes;
  bool compressed_ = false;
};

}  // namespace fastmon
