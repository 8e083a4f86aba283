// Collects the output of `fastmon reduce` from any number of nodes, and tells whose is missing.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "analyzer/read/reduce/coded_lines.h"
#include "analyzer/read/reduce/message.h"

namespace fastmon {

class ReducedNodes {
 public:
  // `text` is what follows kCodedLineMarker. False if it is not a sound line.
  bool add_line(std::string_view text);

  // Gives up its traces, each once. Throws InputError for a path that no node has.
  void add_traces(FoundTraces& found);

 private:
  struct Node {
    std::optional<Reducer> reducer;  // Nothing until a message is whole.
    std::optional<SearchOutcome> search;
    uint32_t messages = 0, last_message = 0;
    bool other_release = false;

    bool is_whole() const { return search && messages == last_message + 1; }
    std::string name() const;
  };

  void add_trace(TraceFile file);
  void add_searches(FoundTraces& found) const;
  void note_missing_tasks(std::vector<Notice>& notices) const;
  void note_lost_output(std::vector<Notice>& notices) const;
  void note_empty_nodes(std::vector<Notice>& notices) const;

  CodedLineReader lines_;
  std::map<uint64_t, Node> nodes_;           // By the sender in their lines.
  std::map<std::string, TraceFile> traces_;  // By what sets a trace apart from all but its copies.
};

}  // namespace fastmon
