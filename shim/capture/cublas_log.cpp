// The log's times are whole seconds, so a line is tied to its kernel by being read at that kernel's launch.
// It goes to a file, as a pipe that nobody emptied would stop the job.
#include "shim/capture/cublas_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <mutex>
#include <string>
#include <vector>

#include "fastmon/environment.h"
#include "shim/decode/cublas_log_line.h"
#include "shim/record/recorder.h"
#include "shim/session.h"

namespace fastmon::shim {

namespace {

constexpr const char* kFileVariable = "CUBLASLT_LOG_FILE";

class Log {
 public:
  std::string stem;  // The file's path, up to the process id.

  // The matmuls of the calling thread.
  std::vector<Gemm> take() {
    const std::lock_guard lock(mutex_);
    if (descriptor_ < 0 && !open_file()) return {};
    read_lines();
    std::vector<Gemm> own;
    const pid_t thread = unclaimed_.empty() ? 0 : gettid();
    std::erase_if(unclaimed_, [&](const LoggedGemm& logged) {
      if (logged.thread == thread) own.push_back(logged.gemm);
      return logged.thread == thread;
    });
    return own;
  }

 private:
  // Without its name, the file goes when the process does.
  bool open_file() {
    const std::string path = stem + std::to_string(getpid());
    descriptor_ = open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    return descriptor_ >= 0 && fstat(descriptor_, &file_) == 0 && unlink(path.c_str()) == 0;
  }

  void read_lines() {
    constexpr size_t kMostUnclaimed = 1024;
    for (ssize_t count = std::ssize(buffer_); count == std::ssize(buffer_);) {
      count = pread(descriptor_, buffer_.data(), buffer_.size(), offset_);
      std::string_view text(buffer_.data(), static_cast<size_t>(std::max<ssize_t>(count, 0)));
      // A line that another thread is still writing is read again. One that fills the buffer is passed over.
      const size_t whole = text.rfind('\n') + 1;
      offset_ += static_cast<off_t>(whole == 0 && text.size() == buffer_.size() ? text.size() : whole);
      for (size_t end = 0; (end = text.find('\n')) != text.npos; text.remove_prefix(end + 1)) {
        if (const auto logged = parse_cublas_log_line(text.substr(0, end))) unclaimed_.push_back(*logged);
      }
      if (unclaimed_.size() > kMostUnclaimed) unclaimed_.erase(unclaimed_.begin(), unclaimed_.end() - 64);
    }
    if (offset_ - freed_ > 1 << 20) free_disk();
  }

  void free_disk() {
    // The job may have closed the descriptor, and been given its number for a file of its own.
    struct stat now {};
    if (fstat(descriptor_, &now) == 0 && now.st_dev == file_.st_dev && now.st_ino == file_.st_ino)
      fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, offset_);
    freed_ = offset_;
  }

  std::mutex mutex_;
  int descriptor_ = -1;
  struct stat file_ {};
  off_t offset_ = 0, freed_ = 0;
  std::array<char, 16 << 10> buffer_;
  std::vector<LoggedGemm> unclaimed_;
};

Log& log() {
  static Log instance;
  return instance;
}

bool make_private_folder(const std::string& path) {
  mkdir(path.c_str(), S_IRWXU);
  struct stat folder {};
  return lstat(path.c_str(), &folder) == 0 && S_ISDIR(folder.st_mode) && folder.st_uid == geteuid() &&
         (folder.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

}  // namespace

void request_cublas_log() {
  const char* choice = std::getenv("FASTMON_CUBLAS_LOG");
  if (choice == nullptr || std::string_view(choice) != "1") return;
  contained([] {
    const std::string temporary = environment("TMPDIR");
    const std::string folder =
        (temporary.starts_with('/') ? temporary : "/tmp") + "/fastmon-" + std::to_string(geteuid());
    log().stem = folder + "/cublas-";
    const std::string pattern = log().stem + "%i";
    const auto refuse = [](const std::string& cause) {
      report_loss("no_cublas_log", "FASTMON_CUBLAS_LOG has no effect, since " + cause);
    };
    // A parent under the shim has left the same settings.
    if (environment(kFileVariable) != pattern) {
      for (const char* name : {kFileVariable, "CUBLASLT_LOG_MASK", "CUBLASLT_LOG_LEVEL"}) {
        if (!environment(name).empty()) return refuse(std::string(name) + " is set; unset it");
      }
    }
    if (!make_private_folder(folder)) return refuse(folder + " is not a private folder; set TMPDIR");
    unlink((log().stem + std::to_string(getpid())).c_str());  // Of an earlier process with this id.
    recorder.follows_cublas_log =
        setenv(kFileVariable, pattern.c_str(), 1) == 0 && setenv("CUBLASLT_LOG_MASK", "2", 1) == 0;
  });
}

void withdraw_cublas_log() {
  const char* file = std::getenv(kFileVariable);
  const std::string_view path = file != nullptr ? file : "";
  if (!path.ends_with("/cublas-%i") || path.find("/fastmon-") == path.npos) return;
  unsetenv(kFileVariable);
  unsetenv("CUBLASLT_LOG_MASK");
}

CallId claim_logged_gemms(CallId wrapped_call, int device) {
  static const bool tf32_forbidden = environment("NVIDIA_TF32_OVERRIDE") == "0";
  static std::atomic<bool> told{false};
  CallId call = wrapped_call;
  contained([&] {
    std::vector<Gemm> gemms = log().take();
    if (call != 0 || gemms.empty()) return;
    call = new_call_id();
    for (Gemm& gemm : gemms) {
      gemm.call = call;
      if (tf32_forbidden && gemm.type == DataType::kTf32) gemm.type = DataType::kF32;
      record(device, gemm);
    }
    if (told.exchange(true)) return;
    report_loss("cublas_log",
                "GEMM shapes come from cuBLASLt's log, which is not known to list every call, so FLOPs and "
                "MFU are estimates");
  });
  return call;
}

}  // namespace fastmon::shim
