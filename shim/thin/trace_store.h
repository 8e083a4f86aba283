// Where a trace's text is kept. It only grows, but for its last line, which the next write replaces.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace fastmon::shim {

class TraceStore {
 public:
  virtual ~TraceStore() = default;

  // Without the last line.
  virtual int64_t size() const = 0;

  virtual void append(std::string_view lines, std::string_view last_line) = 0;

  // False where what has been written cannot be changed. The store then leaves out every last line.
  virtual bool overwrite(int64_t at, std::string_view text) = 0;

  // In one move. False, with nothing changed, if it cannot.
  virtual bool replace(int64_t from, int64_t to, std::string_view text) = 0;
};

class MemoryStore final : public TraceStore {
 public:
  int64_t size() const override { return std::ssize(lines_); }

  void append(std::string_view lines, std::string_view last_line) override {
    lines_ += lines;
    last_line_ = last_line;
  }

  bool overwrite(int64_t at, std::string_view text) override {
    lines_.replace(static_cast<size_t>(at), text.size(), text);
    return true;
  }

  bool replace(int64_t from, int64_t to, std::string_view text) override {
    lines_.replace(static_cast<size_t>(from), static_cast<size_t>(to - from), text);
    return true;
  }

  std::string text() const { return lines_ + last_line_; }

 private:
  std::string lines_, last_line_;
};

}  // namespace fastmon::shim
