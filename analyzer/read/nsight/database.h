// A read-only SQLite file that may be cut off or damaged.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct sqlite3;
struct sqlite3_stmt;

namespace fastmon {

class Columns {
 public:
  explicit Columns(sqlite3_stmt* statement) : statement_(statement) {}

  // NULL reads as 0 and as empty text.
  int64_t operator[](int column) const;
  std::string_view text(int column) const;

 private:
  sqlite3_stmt* statement_;
};

class Database {
 public:
  // Throws InputError.
  explicit Database(const std::string& path);

  // Visits the rows up to any damage. False if the table or a column is missing, as exports hold only what
  // was recorded and their columns vary by version.
  bool select(const std::string& columns, const std::string& table,
              const std::function<void(Columns)>& visit);

  bool damaged() const { return damaged_; }

 private:
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
  int64_t most_rows_ = 0;
  bool damaged_ = false;
};

}  // namespace fastmon
