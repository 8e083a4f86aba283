#include "analyzer/read/files/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "analyzer/read/input_error.h"
#include "fastmon/environment.h"

namespace fastmon {
namespace {

class SpooledStream final : public ByteStream {
 public:
  SpooledStream(int descriptor, int64_t start, int64_t end, std::atomic<int64_t>* bytes_read)
      : descriptor_(descriptor), position_(start), end_(end), bytes_read_(bytes_read) {}

  size_t read(char* buffer, size_t size) override {
    size = std::min(size, static_cast<size_t>(end_ - position_));
    const int64_t got = std::max<int64_t>(pread(descriptor_, buffer, size, position_), 0);
    skip(got);
    return static_cast<size_t>(got);
  }

  void skip(int64_t bytes) override {
    bytes = std::min(bytes, end_ - position_);
    position_ += bytes;
    if (bytes_read_) *bytes_read_ += bytes;
  }

 private:
  int descriptor_;
  int64_t position_, end_;
  std::atomic<int64_t>* bytes_read_;
};

}  // namespace

Spool::~Spool() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t Spool::add(const std::string& path, ByteStream& content) {
  const std::string folder = environment("TMPDIR", "/tmp");
  const auto fail = [&] {
    return InputError("it cannot be unpacked to " + folder + " (" + std::strerror(errno) +
                      "). Save or unpack it yourself, or set TMPDIR");
  };
  if (descriptor_ < 0) {
    std::string name = folder + "/fastmon-XXXXXX";
    if ((descriptor_ = mkostemp(name.data(), O_CLOEXEC)) < 0) throw fail();
    unlink(name.c_str());
  }
  Extent extent{end_, end_};
  std::string block(size_t{64} << 10, '\0');
  while (const size_t size = content.read(block.data(), block.size())) {
    for (std::string_view rest(block.data(), size); !rest.empty();) {
      const ssize_t written = pwrite(descriptor_, rest.data(), rest.size(), extent.end);
      if (written <= 0) throw fail();
      rest.remove_prefix(static_cast<size_t>(written));
      extent.end += written;
    }
  }
  files_[path] = extent;
  end_ = extent.end;
  return extent.end - extent.start;
}

void Spool::remove(const std::string& path) {
  end_ = files_.at(path).start;
  files_.erase(path);
}

std::unique_ptr<ByteStream> Spool::open(const std::string& path, std::atomic<int64_t>* bytes_read) const {
  const Extent& extent = files_.at(path);
  return std::make_unique<SpooledStream>(descriptor_, extent.start, extent.end, bytes_read);
}

}  // namespace fastmon
