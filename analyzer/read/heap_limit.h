// Stops a small input from taking much memory, whichever reader or library asks for it.
//
// It takes effect in a program whose operator new and operator delete report to it, as the command's do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

namespace fastmon {

// Bounds what the thread that makes it allocates and has not yet freed, for as long as it lasts.
class HeapLimit {
 public:
  struct Exceeded : std::bad_alloc {
    const char* what() const noexcept override {
      return "it unfolds to more than 1,000 times its size in memory, the limit. If it is compressed, "
             "unpack it first";
    }
  };

  explicit HeapLimit(int64_t bytes) : most_(bytes), outer_(current_) { current_ = this; }
  ~HeapLimit() { current_ = outer_; }
  HeapLimit(const HeapLimit&) = delete;
  HeapLimit& operator=(const HeapLimit&) = delete;

  // Null if this thread has none.
  static HeapLimit* current() { return current_; }

  void require(size_t bytes) const {
    if (taken_ > most_ || bytes > static_cast<size_t>(most_ - taken_)) throw Exceeded();
  }
  void take(size_t bytes) { taken_ += static_cast<int64_t>(bytes); }
  void give_back(size_t bytes) { taken_ -= static_cast<int64_t>(bytes); }
  int64_t taken() const { return taken_; }

 private:
  static inline thread_local HeapLimit* current_ = nullptr;

  int64_t most_, taken_ = 0;
  HeapLimit* outer_;
};

}  // namespace fastmon
