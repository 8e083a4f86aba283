#include "analyzer/read/nsight/database.h"

#include <sqlite3.h>
#include <sys/stat.h>

#include "analyzer/read/input_error.h"
#include "analyzer/read/limits.h"

namespace fastmon {
namespace {

// Opened as immutable, it takes no locks and leaves no journal beside the user's file.
std::string immutable_uri(const std::string& path) {
  std::string uri = path.starts_with('/') ? "file://" : "file:";
  for (const char c : path) {
    uri += c == '%' ? "%25" : c == '?' ? "%3f" : c == '#' ? "%23" : std::string(1, c);
  }
  return uri + "?immutable=1";
}

}  // namespace

int64_t Columns::operator[](int column) const { return sqlite3_column_int64(statement_, column); }

std::string_view Columns::text(int column) const {
  const unsigned char* text = sqlite3_column_text(statement_, column);
  return text ? reinterpret_cast<const char*>(text) : "";
}

Database::Database(const std::string& path) : connection_(nullptr, &sqlite3_close) {
  struct stat file = {};
  if (stat(path.c_str(), &file) == 0 && file.st_size > limits::kFileBytes) limits::refuse_file_size();
  // Damaged pages can point in a circle; no true row is smaller than this.
  constexpr int64_t kSmallestRowBytes = 8;
  most_rows_ = file.st_size / kSmallestRowBytes;

  sqlite3* connection = nullptr;
  const int result = sqlite3_open_v2(immutable_uri(path).c_str(), &connection,
                                     SQLITE_OPEN_READONLY | SQLITE_OPEN_URI | SQLITE_OPEN_NOMUTEX, nullptr);
  connection_.reset(connection);
  if (result != SQLITE_OK) throw InputError(std::string("it cannot be opened: ") + sqlite3_errstr(result));
  // A view could run for ever.
  sqlite3_db_config(connection, SQLITE_DBCONFIG_ENABLE_VIEW, 0, nullptr);
  sqlite3_db_config(connection, SQLITE_DBCONFIG_TRUSTED_SCHEMA, 0, nullptr);
  sqlite3_limit(connection, SQLITE_LIMIT_LENGTH, limits::kValueBytes);

  // SQLite refuses a file that is shorter than its header says, unless told to put up with a broken schema.
  select("name", "sqlite_master", [](Columns) {});
  if (damaged_) sqlite3_db_config(connection, SQLITE_DBCONFIG_WRITABLE_SCHEMA, 1, nullptr);
}

bool Database::select(const std::string& columns, const std::string& table,
                      const std::function<void(Columns)>& visit) {
  sqlite3_stmt* prepared = nullptr;
  int result = sqlite3_prepare_v2(connection_.get(), ("SELECT " + columns + " FROM " + table).c_str(), -1,
                                  &prepared, nullptr);
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement(prepared, &sqlite3_finalize);
  if (result != SQLITE_OK) {
    damaged_ |= result != SQLITE_ERROR;
    return false;
  }
  for (int64_t rows = 0; (result = sqlite3_step(prepared)) == SQLITE_ROW && rows < most_rows_; ++rows) {
    visit(Columns(prepared));
  }
  damaged_ |= result != SQLITE_DONE;
  return true;
}

}  // namespace fastmon
