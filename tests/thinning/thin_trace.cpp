// Prints the trace that the shim would have written by default, given the one it wrote with
// FASTMON_DETAIL=full.
#include <iostream>

#include "analyzer/read/fastmon/reader.h"
#include "analyzer/read/files/input_file.h"
#include "tests/thinning/thinned_run.h"

int main(int count, char** words) try {
  if (count != 2) throw std::invalid_argument("usage: thin_trace FULL_TRACE");
  fastmon::InputFile input(words[1]);
  fastmon::test::ThinnedRun run;
  fastmon::read_fastmon_trace(input, words[1], run);
  std::cout << (run.was_killed ? run.pause() : run.finish());
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
