// A listing's progress is its descriptor's offset, which the guard cannot move. So each answer also replaces
// the descriptor with one at the next offset. An entry's offset is a hash of its name, and so does not change
// while the job deletes others.
#include "estimate/guard/listing.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>

#include <cstring>

#include "estimate/guard/system.h"

namespace fastmon::guard {
namespace {

// It has no effect on a folder, and marks the descriptors whose offset is the guard's.
constexpr int kOwnOffsets = O_APPEND;

int64_t offset_of(const std::string& name) {
  constexpr size_t kMostOffset = 1 << 30;  // Every file system can seek that far.
  return static_cast<int64_t>(std::hash<std::string>()(name) % kMostOffset);
}

// The older call has the type in a record's last byte, and the name in its place.
void append_record(std::string& records, const FolderEntry& entry, int64_t next, bool older) {
  constexpr size_t kType = offsetof(dirent64, d_type), kName = offsetof(dirent64, d_name), kAlignment = 8;
  const size_t size = (kName + entry.name.size() + kAlignment) / kAlignment * kAlignment;
  const dirent64 head{entry.inode, next, static_cast<uint16_t>(size)};
  std::string record(size, '\0');
  std::memcpy(record.data(), &head, kType);
  entry.name.copy(&record[older ? kType : kName], entry.name.size());
  record[older ? size - 1 : kType] = static_cast<char>(entry.type);
  records += record;
}

}  // namespace

void Listings::add_routes(Routes& routes) {
  const auto answer = [this](const Call& call) { return read_entries(call); };
  routes.push_back({SYS_getdents64, answer});
#ifdef __x86_64__
  routes.push_back({SYS_getdents, answer});
#endif
}

Answer Listings::read_entries(const Call& call) {
  const JobThread thread = call.thread();
  const int descriptor = call.integer(0);
  const std::string link = thread.descriptor(descriptor), real = link_target(link);
  if (!real.starts_with('/')) return Answer::allow();
  const Place folder = overlay_.at(overlay_.seen_as(real));
  if (folder.change == nullptr) return Answer::allow();
  if (!folder.change->folder) return folder.change->deleted ? Answer::error(ENOENT) : Answer::allow();

  const std::string state = "fdinfo/" + std::to_string(descriptor);
  const int64_t flags = thread.field(state, "flags:");
  int64_t offset = thread.field(state, "pos:");
  // It began before the job's first change, and need not show that.
  if (offset != 0 && (flags & kOwnOffsets) == 0) return Answer::allow();
  if (offset == 0 || path_ != folder.path) {
    entries_.clear();
    path_ = folder.path;
    for (FolderEntry& entry : overlay_.list(folder)) entries_.emplace(offset_of(entry.name), entry);
  }

  std::string records;
  for (auto entry = entries_.lower_bound(offset); entry != entries_.end();) {
    std::string group;  // Entries with one hash go together.
    const int64_t next = entry->first + 1;
    for (; entry != entries_.end() && entry->first < next; ++entry)
      append_record(group, entry->second, next, call.number() != SYS_getdents64);
    if (records.size() + group.size() > static_cast<uint32_t>(call.argument(2))) {
      if (records.empty()) fail(EINVAL);
      break;
    }
    records += group;
    offset = next;
  }
  if (records.empty()) return Answer::result(0);
  thread.write(call.argument(1), records.data(), records.size());
  const Descriptor moved_on(checked(open(link.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC | kOwnOffsets)));
  checked(lseek(moved_on.get(), offset, SEEK_SET));
  call.give(moved_on.get(), (flags & O_CLOEXEC) != 0, descriptor);
  return Answer::result(std::ssize(records));
}

}  // namespace fastmon::guard
