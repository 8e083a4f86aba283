#include "analyzer/read/files/archive.h"

#include <archive.h>
#include <archive_entry.h>

#include <clocale>
#include <exception>

#include "analyzer/read/input_error.h"
#include "analyzer/read/limits.h"

namespace fastmon {
namespace {

bool is_xz_or_bzip2(std::string_view head) { return head.starts_with("\3757zXZ") || head.starts_with("BZh"); }

// In the C locale, libarchive gives no name that is not ASCII.
class Utf8Names {
 public:
  Utf8Names() : own_(newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr)), before_(uselocale(own_)) {}
  ~Utf8Names() {
    uselocale(before_);
    if (own_ != nullptr) freelocale(own_);
  }
  Utf8Names(const Utf8Names&) = delete;
  Utf8Names& operator=(const Utf8Names&) = delete;

 private:
  locale_t own_, before_;
};

// Reads front to back, so a zip that has lost its directory, which comes last, still gives its files.
class ArchiveReader {
 public:
  ArchiveReader(ByteStream& input, int64_t most_bytes) : input_(input), most_bytes_(most_bytes) {
    archive_read_support_filter_xz(archive_.get());
    archive_read_support_filter_bzip2(archive_.get());
    archive_read_support_format_tar(archive_.get());
    archive_read_support_format_zip_streamable(archive_.get());
    archive_read_set_options(archive_.get(), "tar:read_concatenated_archives");
    opened_ = succeeded(archive_read_open(archive_.get(), this, nullptr, &supply, nullptr));
  }

  // Null at the end.
  archive_entry* next() {
    archive_entry* entry = nullptr;
    const int result = opened_ ? archive_read_next_header(archive_.get(), &entry) : ARCHIVE_EOF;
    return result != ARCHIVE_EOF && succeeded(result) ? entry : nullptr;
  }

  size_t read(char* buffer, size_t size) {
    size_t filled = 0;
    for (la_ssize_t got = 1; filled < size && got > 0; filled += static_cast<size_t>(got)) {
      got = archive_read_data(archive_.get(), buffer + filled, size - filled);
      if (got >= 0) continue;
      note_failure();
      got = 0;
    }
    if ((given_ += static_cast<int64_t>(filled)) > most_bytes_) limits::refuse_expansion();
    return filled;
  }

  const std::string& damage() const { return damage_; }

 private:
  // An exception must not pass through libarchive.
  static la_ssize_t supply(archive*, void* reader, const void** bytes) {
    auto& self = *static_cast<ArchiveReader*>(reader);
    try {
      *bytes = self.block_.data();
      return static_cast<la_ssize_t>(self.input_.read(self.block_.data(), self.block_.size()));
    } catch (...) {
      self.thrown_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  void note_failure() {
    if (thrown_) std::rethrow_exception(thrown_);
    const char* cause = archive_error_string(archive_.get());
    if (damage_.empty())
      damage_ = !input_.damage().empty() ? input_.damage() : cause ? cause : "it ends early";
  }

  bool succeeded(int result) {
    const bool good = result == ARCHIVE_OK || result == ARCHIVE_WARN;
    if (!good) note_failure();
    return good;
  }

  Utf8Names names_;
  ByteStream& input_;
  int64_t most_bytes_, given_ = 0;
  std::string block_ = std::string(size_t{64} << 10, '\0'), damage_;
  std::exception_ptr thrown_;
  bool opened_ = false;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), &archive_read_free};
};

class MemberStream final : public ByteStream {
 public:
  explicit MemberStream(ArchiveReader& reader) : reader_(reader) {}

  size_t read(char* buffer, size_t size) override {
    const size_t got = ended_ ? 0 : reader_.read(buffer, size);
    ended_ = got < size;
    return got;
  }

 private:
  ArchiveReader& reader_;
  bool ended_ = false;
};

}  // namespace

bool may_be_archive(std::string_view head) {
  constexpr size_t kTarMagicOffset = 257;
  return head.starts_with("PK\3\4") || is_xz_or_bzip2(head) ||
         (head.size() > kTarMagicOffset && head.substr(kTarMagicOffset).starts_with("ustar") &&
          head.find('\0') < kTarMagicOffset);
}

std::string for_each_member(InputFile& input, int64_t most_bytes,
                            const std::function<void(ArchiveMember)>& visit) {
  ArchiveReader reader(input, most_bytes);
  size_t entries = 0;
  for (archive_entry* entry = reader.next(); entry != nullptr; entry = reader.next()) {
    if (++entries > limits::kFiles) {
      throw InputError("it holds more than " + std::to_string(limits::kFiles) +
                       " files, the limit for one report. Pack only the run's own folder");
    }
    if (archive_entry_is_data_encrypted(entry) != 0) throw InputError("it is encrypted. Unpack it first");
    if (archive_entry_filetype(entry) != AE_IFREG || archive_entry_hardlink(entry) != nullptr) continue;
    const char* name = archive_entry_pathname(entry);
    const int64_t modified_s = std::clamp<int64_t>(archive_entry_mtime(entry), 0, int64_t{1} << 32);
    visit({name != nullptr ? name : "file " + std::to_string(entries), modified_s * 1'000'000'000,
           std::make_unique<MemberStream>(reader)});
    // Passing over a file unpacks it too, and must count towards the limit.
    if (reader.damage().empty()) MemberStream(reader).skip(INT64_MAX);
  }
  if (entries > 0) return reader.damage();
  if (is_xz_or_bzip2(input.head()))
    throw InputError("it is compressed with neither gzip nor zstd, and is no tar archive. Unpack it first");
  throw InputError("it is an archive that is cut off or damaged before its first file");
}

}  // namespace fastmon
