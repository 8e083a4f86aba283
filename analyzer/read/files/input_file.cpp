#include "analyzer/read/files/input_file.h"

#include <fcntl.h>
#include <isa-l/igzip_lib.h>
#include <unistd.h>
#include <zstd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "analyzer/read/input_error.h"
#include "analyzer/read/limits.h"

namespace fastmon {
namespace {

constexpr std::string_view kGzipMagic = "\x1f\x8b";
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

bool is_zstd(std::string_view head) {
  // pzstd starts with a skippable frame.
  return head.starts_with("\x28\xb5\x2f\xfd") || head.starts_with("\x50\x2a\x4d\x18");
}

// A named pipe that nobody writes to gives nothing, where fopen() would wait for ever.
FILE* open_without_waiting(const std::string& path) {
  if (path == "-") return fdopen(dup(STDIN_FILENO), "rb");
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return nullptr;
  fcntl(descriptor, F_SETFL, 0);
  return fdopen(descriptor, "rb");
}

class DiskStream final : public ByteStream {
 public:
  DiskStream(const std::string& path, std::atomic<int64_t>* bytes_read)
      : file_(open_without_waiting(path), &std::fclose), bytes_read_(bytes_read) {
    if (!file_) throw InputError(std::string("it cannot be opened: ") + std::strerror(errno));
  }

  size_t read(char* buffer, size_t size) override {
    size = std::fread(buffer, 1, size, file_.get());
    if (std::ferror(file_.get())) damage_ = std::string("reading it failed: ") + std::strerror(errno);
    if (bytes_read_) *bytes_read_ += static_cast<int64_t>(size);
    return size;
  }

  void skip(int64_t bytes) override {
    if (fseeko(file_.get(), bytes, SEEK_CUR) != 0) return ByteStream::skip(bytes);
    if (bytes_read_) *bytes_read_ += bytes;
  }

  std::string damage() const override { return damage_; }

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  std::atomic<int64_t>* bytes_read_;
  std::string damage_;
};

// Feeds a decoder through any number of members, as `cat a.gz b.gz` makes them.
class Decompressor : public ByteStream {
 public:
  Decompressor(std::string_view format, std::string head, std::unique_ptr<ByteStream> rest)
      : format_(format), input_(std::move(head)), unread_(input_), source_(std::move(rest)) {}

  size_t read(char* buffer, size_t size) final {
    size_t filled = 0;
    while (filled < size && !ended_) {
      if (unread_.empty()) refill();
      const bool starved = unread_.empty();
      if (starved && between_members_) break;
      const Progress progress = decode(unread_, buffer + filled, size - filled);
      filled += progress.written;
      if (progress.failed) {
        // Padding after a whole member is no loss.
        if (!between_members_ || progress.written > 0) damage_ = "damaged";
        ended_ = true;
      } else if (starved && progress.written == 0 && !progress.member_ended) {
        damage_ = "cut off";
        ended_ = true;
      }
      between_members_ = progress.member_ended;
    }
    return filled;
  }

  std::string damage() const final {
    return damage_.empty() ? source_->damage() : "its " + std::string(format_) + " data is " + damage_;
  }

 protected:
  struct Progress {
    size_t written;
    bool member_ended, failed;
  };

  // Drops from `input` what it consumes.
  virtual Progress decode(std::string_view& input, char* output, size_t size) = 0;

 private:
  void refill() {
    input_.resize(InputFile::kHeadBytes);
    unread_ = {input_.data(), source_->read(input_.data(), input_.size())};
  }

  std::string_view format_;
  std::string input_;
  std::string_view unread_;
  std::unique_ptr<ByteStream> source_;
  std::string damage_;
  bool between_members_ = false, ended_ = false;
};

class GzipStream final : public Decompressor {
 public:
  GzipStream(std::string head, std::unique_ptr<ByteStream> rest)
      : Decompressor("gzip", std::move(head), std::move(rest)) {
    restart();
  }

 private:
  void restart() {
    isal_inflate_init(&state_);
    state_.crc_flag = ISAL_GZIP;
  }

  Progress decode(std::string_view& input, char* output, size_t size) override {
    state_.next_in = reinterpret_cast<uint8_t*>(const_cast<char*>(input.data()));
    state_.avail_in = static_cast<uint32_t>(input.size());
    state_.next_out = reinterpret_cast<uint8_t*>(output);
    const auto room = static_cast<uint32_t>(std::min<size_t>(size, 1U << 30));
    state_.avail_out = room;
    const bool failed = isal_inflate(&state_) != ISAL_DECOMP_OK;
    const Progress progress{room - std::min(room, state_.avail_out), state_.block_state == ISAL_BLOCK_FINISH,
                            failed};
    if (!failed) input.remove_prefix(input.size() - state_.avail_in);
    if (progress.member_ended) restart();
    return progress;
  }

  inflate_state state_{};
};

class ZstdStream final : public Decompressor {
 public:
  ZstdStream(std::string head, std::unique_ptr<ByteStream> rest)
      : Decompressor("zstd", std::move(head), std::move(rest)) {
    constexpr int kLongestWindowLog = 31;  // As `zstd --long=31` writes.
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, kLongestWindowLog);
  }

 private:
  Progress decode(std::string_view& input, char* output, size_t size) override {
    ZSTD_inBuffer in{input.data(), input.size(), 0};
    ZSTD_outBuffer out{output, size, 0};
    const size_t result = ZSTD_decompressStream(context_.get(), &out, &in);
    input.remove_prefix(in.pos);
    return {out.pos, result == 0, ZSTD_isError(result) != 0};
  }

  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), &ZSTD_freeDCtx};
};

}  // namespace

bool is_compressed(std::string_view head) { return head.starts_with(kGzipMagic) || is_zstd(head); }

std::unique_ptr<ByteStream> open_on_disk(const std::string& path, std::atomic<int64_t>* bytes_read) {
  return std::make_unique<DiskStream>(path, bytes_read);
}

void InputFile::read_head() {
  head_.resize(kHeadBytes);
  head_.resize(rest_->read(head_.data(), head_.size()));
  if (head_.starts_with(kByteOrderMark)) head_.erase(0, kByteOrderMark.size());
}

InputFile InputFile::as_stored(std::unique_ptr<ByteStream> stored) {
  InputFile file;
  file.rest_ = std::move(stored);
  file.read_head();
  return file;
}

InputFile::InputFile(std::unique_ptr<ByteStream> stored, int64_t allowance) : rest_(std::move(stored)) {
  read_head();
  for (int layers = 0; is_compressed(head_); ++layers, read_head()) {
    if (layers == limits::kCompressionLayers) throw InputError("it is compressed more than twice over");
    compressed_ = true;
    allowance_ = allowance;
    if (head_.starts_with(kGzipMagic)) {
      rest_ = std::make_unique<GzipStream>(head_, std::move(rest_));
    } else {
      rest_ = std::make_unique<ZstdStream>(head_, std::move(rest_));
    }
  }
}

void InputFile::skip(int64_t bytes) {
  bytes = std::min(bytes, std::min(allowance_, limits::kFileBytes) - position_);
  rest_->skip(bytes - std::clamp<int64_t>(std::ssize(head_) - position_, 0, bytes));
  position_ += bytes;
}

size_t InputFile::read(char* buffer, size_t size) {
  const size_t held = head_.copy(buffer, size, std::min(head_.size(), static_cast<size_t>(position_)));
  size = held + rest_->read(buffer + held, size - held);
  position_ += static_cast<int64_t>(size);
  if (position_ > limits::kFileBytes) limits::refuse_file_size();
  if (position_ > allowance_) limits::refuse_expansion();
  return size;
}

}  // namespace fastmon
