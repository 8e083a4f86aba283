#include "shim/write/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "shim/log.h"
#include "shim/write/files.h"

namespace fastmon::shim {
namespace {

constexpr size_t kBatchBytes = size_t{256} << 10;

void add_to_list(const std::string& list, const std::string& path) {
  const int descriptor = list.empty() ? -1 : open_for_append(list, 0);
  if (descriptor < 0) return;
  write_all(descriptor, path + '\0');
  close(descriptor);
}

}  // namespace

TraceFile::TraceFile(const RunPlace& place, int64_t budget_bytes) : budget_bytes_(budget_bytes) {
  create(place);
  encoder_.add_header(place.process);
  flush();
  add_to_list(place.trace_list, descriptor_ >= 0 ? path_ : "");
}

void TraceFile::create(const RunPlace& place) {
  const ProcessInfo& process = place.process;
  // Hosts may share the folder, and containers may share a host's name and their process ids.
  std::string stem = process.rank ? "rank" + std::to_string(*process.rank) + "-" : "";
  stem += process.host + "-" + std::to_string(process.pid);
  std::ranges::replace(stem, '/', '_');
  if (make_folders(place.folder, place.own_names)) {
    int copy = 0;
    do {
      path_ = place.folder + "/" + stem + (++copy > 1 ? "-" + std::to_string(copy) : "");
      descriptor_ = open_for_append(path_.append(trace::kExtension), O_CREAT | O_EXCL);
    } while (descriptor_ < 0 && errno == EEXIST);
  }
  struct stat file {};
  if (descriptor_ < 0 || fstat(descriptor_, &file) != 0) {
    return give_up("cannot write to " + place.folder);
  }
  device_ = file.st_dev;
  inode_ = file.st_ino;
  log_debug("recording to " + path_);
}

void TraceFile::add(const Event& event) {
  if (descriptor_ < 0) return;
  encoder_.add(event);
  const size_t held = encoder_.text().size();
  if (written_bytes_ + static_cast<int64_t>(held) >= budget_bytes_) return stop_at_budget(event.time_ns);
  if (held >= kBatchBytes) flush();
}

void TraceFile::add(const trace::Dropped& dropped) {
  if (descriptor_ >= 0) encoder_.add(dropped);
}

void TraceFile::flush() {
  if (descriptor_ >= 0 && !encoder_.text().empty()) {
    if (!regain_descriptor() || !write_all(descriptor_, encoder_.text())) give_up("cannot write to " + path_);
    written_bytes_ += static_cast<int64_t>(encoder_.text().size());
  }
  encoder_.clear();
}

void TraceFile::finish(int64_t time_ns) {
  encoder_.add_trailer(time_ns);
  flush();
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = -1;
}

// The job may have closed every descriptor, and the number may now be that of a file of its own.
bool TraceFile::regain_descriptor() {
  struct stat file {};
  if (fstat(descriptor_, &file) != 0 || file.st_dev != device_ || file.st_ino != inode_) {
    descriptor_ = open_for_append(path_, 0);
    return descriptor_ >= 0;
  }
  errno = ENOENT;
  return file.st_nlink > 0;
}

void TraceFile::stop_at_budget(int64_t time_ns) {
  const Notice notice{"disk_budget",
                      "the trace reached its disk budget and ends here, so it lacks later steps; "
                      "set FASTMON_DISK_BUDGET_MB to keep more"};
  log_warning(notice.message);
  encoder_.add(Event{.time_ns = time_ns, .what = notice});
  finish(time_ns);
}

void TraceFile::give_up(const std::string& what) {
  const std::string reason = std::generic_category().message(errno);
  log_warning(what + " (" + reason + "), so " +
              (written_bytes_ > 0 ? "the trace ends here" : "there is no trace") +
              "; set FASTMON_DIR to a writable folder with room");
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = -1;
}

}  // namespace fastmon::shim
