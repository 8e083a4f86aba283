// The shim frees nothing at exit. LeakSanitizer would fail a job that was built with it for that.
#pragma once

extern "C" {
[[gnu::weak]] void __lsan_disable();
[[gnu::weak]] void __lsan_enable();
}

namespace fastmon::shim {

// While it lives, what this thread allocates is not the job's to answer for.
class NoLeakCheck {
 public:
  NoLeakCheck() {
    if (&__lsan_disable != nullptr) __lsan_disable();
  }
  ~NoLeakCheck() {
    if (&__lsan_enable != nullptr) __lsan_enable();
  }
  NoLeakCheck(const NoLeakCheck&) = delete;
  NoLeakCheck& operator=(const NoLeakCheck&) = delete;
};

}  // namespace fastmon::shim
