// Bytes that never change. Past a budget for all of them together, new ones wait in a temporary file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace fastmon::pack {

class SpillFile;

class StoredBytes {
 public:
  explicit StoredBytes(std::string bytes);
  ~StoredBytes();
  StoredBytes(const StoredBytes&) = delete;
  StoredBytes& operator=(const StoredBytes&) = delete;

  size_t size() const { return size_; }
  bool spilled() const { return file_ != nullptr; }

  // The result may lie in `buffer`.
  std::string_view read(size_t offset, size_t size, std::string& buffer) const;

  // Returns the budget that held before.
  static size_t set_budget(size_t bytes);

 private:
  size_t size_;
  std::string held_;
  std::shared_ptr<SpillFile> file_;
  int64_t file_offset_ = 0;
};

}  // namespace fastmon::pack
