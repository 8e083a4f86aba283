// One of the job's calls on a file, with its paths resolved, and the functions that answer each kind.
#pragma once

#include "estimate/guard/call.h"
#include "estimate/guard/overlay.h"

namespace fastmon::guard {

struct FileCall {
  const Call& call;
  Overlay& overlay;
  int path_index;         // Of the argument that names the file, by path or else by descriptor.
  int target_index = -1;  // Of the new name, in a rename or a link.
  int flags = 0;
  mode_t creation_mode = 0;  // Of an open.
  Place place = {}, target = {};

  // The arguments after the path are in the same order in all variants of a call.
  uint64_t after_path(int count) const { return call.argument(path_index + count); }

  // Has the kernel carry the call out on that real path, and on the target's.
  Answer run_on(const std::string& real) const;

  mode_t less_umask(uint64_t mode) const;
};

// In file_reads.cpp. The file exists.
Answer look_at(const FileCall& file);
Answer watch(const FileCall& file);
Answer read_status(const FileCall& file);
Answer check_access(const FileCall& file);
Answer read_link(const FileCall& file);
Answer execute(const FileCall& file);

// In file_changes.cpp. Except in an open, the file lies in the overlay.
Answer open_file(const FileCall& file);
Answer make_folder(const FileCall& file);
Answer make_node(const FileCall& file);
Answer make_symbolic_link(const FileCall& file);
Answer make_hard_link(const FileCall& file);
Answer remove_name(const FileCall& file);
Answer rename_file(const FileCall& file);
Answer truncate_file(const FileCall& file);
Answer change_mode(const FileCall& file);
Answer change_owner(const FileCall& file);
Answer change_times(const FileCall& file);
Answer change_attribute(const FileCall& file);
Answer change_attribute_by_descriptor(const FileCall& file);

bool opens_for_writing(int flags);

}  // namespace fastmon::guard
