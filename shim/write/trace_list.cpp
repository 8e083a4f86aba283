#include "shim/write/trace_list.h"

#include <fcntl.h>
#include <unistd.h>

#include "shim/write/files.h"

namespace fastmon::shim {

void add_to_trace_list(const TraceLists& lists, std::string_view entry) {
  if (lists.local.empty()) return;
  int descriptor = open_for_append(lists.local, 0);
  if (descriptor < 0 && lists.shared.starts_with('/') &&
      make_folders(lists.shared.substr(0, lists.shared.rfind('/'))))
    descriptor = open_for_append(lists.shared, O_CREAT);
  if (descriptor < 0) return;
  write_all(descriptor, std::string(entry) + '\0');
  close(descriptor);
}

}  // namespace fastmon::shim
