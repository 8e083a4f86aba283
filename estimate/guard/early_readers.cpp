#include "estimate/guard/early_readers.h"

#include <fcntl.h>
#include <linux/kcmp.h>
#include <sys/file.h>
#include <sys/syscall.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace fastmon::guard {
namespace {

std::string state_of(int descriptor) { return "fdinfo/" + std::to_string(descriptor); }

// A link's own mode tells how the file was opened.
bool only_reads(const JobThread& process, int descriptor, FileId file) {
  const std::string link = process.descriptor(descriptor);
  struct stat own {
  }, status{};
  return stat(link.c_str(), &status) == 0 && id_of(status) == file && lstat(link.c_str(), &own) == 0 &&
         (own.st_mode & (S_IRUSR | S_IWUSR)) == S_IRUSR;
}

// LOCK_EX, LOCK_SH or 0.
int lock_held_by(const JobThread& process, int descriptor) {
  std::ifstream lines(process.entry(state_of(descriptor)));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("lock:") && line.find("FLOCK") != std::string::npos)
      return line.find("WRITE") != std::string::npos ? LOCK_EX : LOCK_SH;
  }
  return 0;
}

}  // namespace

void EarlyReaders::add_routes(Routes& routes) {
  routes.push_back({SYS_flock, [this](const Call&) {
                      tidy();
                      return Answer::allow();
                    }});
}

void EarlyReaders::find_readers(const CopiedFile& copied, const Call& call) {
  File file{copied.original, Descriptor(checked(open(copied.stored.c_str(), O_RDONLY | O_CLOEXEC)))};
  for (const pid_t pid : family_.living()) {
    const JobThread process(pid);
    std::error_code gone;
    for (std::filesystem::directory_iterator link(process.entry("fd"), gone), end; link != end;
         link.increment(gone)) {
      Reader reader{process, std::stoi(link->path().filename())};
      if (!only_reads(process, reader.descriptor, file.original)) continue;
      for (Reader& other : file.readers) {
        // Where a container forbids the comparison, they may be one.
        if (syscall(SYS_kcmp, pid, other.process.id(), KCMP_FILE, reader.descriptor, other.descriptor) <= 0)
          reader.shared = other.shared = true;
      }
      if (const int lock = lock_held_by(process, reader.descriptor)) flock(file.copy.get(), lock | LOCK_NB);
      file.readers.push_back(reader);
    }
  }
  move_readers(file, call);
  if (file.readers.empty()) return;
  stale_files_.push_back(copied.path);
  files_.push_back(std::move(file));
}

void EarlyReaders::move_readers(File& file, const Call& call) {
  std::erase_if(file.readers, [&](const Reader& reader) {
    const auto& [process, descriptor, shared] = reader;
    if (shared || access(process.entry("task/" + std::to_string(call.thread().id())).c_str(), F_OK) != 0 ||
        lock_held_by(process, descriptor) != 0)
      return false;
    try {
      const std::string copy = JobThread(getpid()).descriptor(file.copy.get());
      const Descriptor moved(checked(open(copy.c_str(), O_RDONLY | O_CLOEXEC)));
      const bool close_on_exec = (process.field(state_of(descriptor), "flags:") & O_CLOEXEC) != 0;
      checked(lseek(moved.get(), process.field(state_of(descriptor), "pos:"), SEEK_SET));
      if (only_reads(process, descriptor, file.original)) call.give(moved.get(), close_on_exec, descriptor);
    } catch (const std::system_error&) {  // It was closed, or the copy may not be read.
    }
    return true;
  });
}

void EarlyReaders::catch_up(const Call& call) {
  for (File& file : files_) move_readers(file, call);
  for (const CopiedFile& copied : overlay_.take_copied_files()) {
    try {
      find_readers(copied, call);
    } catch (const std::system_error&) {  // The copy may not be read.
    }
  }
}

void EarlyReaders::tidy() {
  files_.remove_if([](File& file) {
    std::erase_if(file.readers,
                  [&](const Reader& one) { return !only_reads(one.process, one.descriptor, file.original); });
    const auto locks = [](const Reader& one) { return lock_held_by(one.process, one.descriptor) != 0; };
    if (std::ranges::none_of(file.readers, locks)) flock(file.copy.get(), LOCK_UN);
    return file.readers.empty();
  });
}

}  // namespace fastmon::guard
