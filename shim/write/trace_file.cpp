#include "shim/write/trace_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "fastmon/trace_format.h"
#include "shim/log.h"
#include "shim/session.h"
#include "shim/write/writer_progress.h"

namespace fastmon::shim {
namespace {

constexpr int kNewFile = O_RDWR | O_CREAT | O_EXCL;

bool write_at(OwnFile& file, int64_t offset, std::string_view text) {
  const int descriptor = file.descriptor();
  while (descriptor >= 0 && !text.empty()) {
    note_progress();
    const ssize_t written = pwrite(descriptor, text.data(), text.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return false;
    text.remove_prefix(static_cast<size_t>(written));
    offset += written;
  }
  return descriptor >= 0;
}

}  // namespace

TraceFile::TraceFile(const RunPlace& place) {
  const ProcessInfo& process = place.process;
  // Hosts may share the folder, and containers may share a host's name and their process ids.
  std::string stem = process.rank ? "rank" + std::to_string(*process.rank) + "-" : "";
  stem += process.host + "-" + std::to_string(process.pid);
  std::ranges::replace(stem, '/', '_');
  if (make_folders(place.folder, place.own_names)) {
    for (int copy = 1;; ++copy) {
      std::string path = place.folder + "/" + stem + (copy > 1 ? "-" + std::to_string(copy) : "");
      if (file_->open(path.append(trace::kExtension), kNewFile) || errno != EEXIST) break;
    }
  }
  if (file_->is_open()) {
    log_debug("recording to " + path());
  } else {
    give_up("cannot write to " + place.folder);
  }
  add_to_trace_list(place.trace_lists, path());
}

// One write replaces the last line. Spaces make up for a shorter one: had the file to shrink first, readers
// on other hosts would mostly find the line missing.
void TraceFile::append(std::string_view lines, std::string_view last_line) {
  if (only_grows_) last_line = {};
  const int64_t offset = std::exchange(size_, size_ + std::ssize(lines));
  if (!file_->is_open() || lines.size() + last_line.size() == 0) return;
  std::string joined;
  if (!last_line.empty() || !last_line_.empty()) {
    joined.append(lines).append(last_line);
    const int64_t spare = std::max<int64_t>(std::ssize(last_line_) - std::ssize(joined), 0);
    joined.insert(joined.size() - 1, static_cast<size_t>(spare), ' ');
    if (last_line.empty()) size_ += spare;
  }
  if (write_at(*file_, offset, joined.empty() ? lines : joined)) {
    if (!joined.empty()) last_line_.assign(joined, static_cast<size_t>(size_ - offset));
    return;
  }
  size_ = offset;
  restore_last_line();
  give_up("cannot write to " + file_->path());
}

// A disk that fills takes the part of a write that needs no new room, which is where the snapshot was.
void TraceFile::restore_last_line() {
  const KeepErrno keep_errno;
  if (!last_line_.empty() && ftruncate(file_->descriptor(), size_ + std::ssize(last_line_)) == 0)
    write_at(*file_, size_, last_line_);
}

// Mounted object stores only append.
bool TraceFile::overwrite(int64_t at, std::string_view text) {
  only_grows_ = only_grows_ || (file_->is_open() && !write_at(*file_, at, text));
  if (only_grows_ && !file_->is_open()) give_up("cannot write to " + file_->path());
  return !only_grows_;
}

// The draft is hidden from `fastmon report`, and the trace stays whole until the draft takes its name.
bool TraceFile::replace(int64_t from, int64_t to, std::string_view text) {
  if (file_->is_open()) {
    const std::string path = file_->path();
    const std::string draft_path = std::string(path).insert(path.rfind('/') + 1, ".") + ".new";
    unlink(draft_path.c_str());
    auto draft = std::make_unique<OwnFile>();
    if (!draft->open(draft_path, kNewFile) || !copy(0, from, *draft, 0) || !write_at(*draft, from, text) ||
        !copy(to, size_ + std::ssize(last_line_), *draft, from + std::ssize(text)) ||
        std::rename(draft_path.c_str(), path.c_str()) != 0) {
      log_debug("cannot rewrite " + path + " (" + std::generic_category().message(errno) + ")");
      unlink(draft_path.c_str());
      return false;
    }
    draft->moved_to(path);
    file_ = std::move(draft);
  }
  size_ += std::ssize(text) - (to - from);
  return true;
}

bool TraceFile::copy(int64_t from, int64_t to, OwnFile& draft, int64_t draft_offset) {
  std::string block(size_t{256} << 10, '\0');
  while (from < to) {
    const int descriptor = file_->descriptor();
    const auto wanted = static_cast<size_t>(std::min(to - from, std::ssize(block)));
    const ssize_t got = descriptor < 0 ? -1 : pread(descriptor, block.data(), wanted, from);
    if (got <= 0 || !write_at(draft, draft_offset, {block.data(), static_cast<size_t>(got)})) return false;
    from += got;
    draft_offset += got;
  }
  return true;
}

void TraceFile::give_up(const std::string& what) {
  const std::string reason = std::generic_category().message(errno);
  log_warning(what + " (" + reason + "), so " + (size_ > 0 ? "the trace ends here" : "there is no trace") +
              "; set FASTMON_DIR to a writable folder with room");
  file_->close();
}

}  // namespace fastmon::shim
