// Gives any bytes to the reader that they are meant for, and its events to inference. tests/read/fuzz runs it
// under libFuzzer; the unit tests run it on seeded mutations.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "analyzer/read/load_run.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::string path =
      std::filesystem::temp_directory_path() / ("fastmon-fuzz-" + std::to_string(getpid()));
  std::ofstream(path).write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  int result = 0;
  try {
    fastmon::load_run({path});
  } catch (const fastmon::InputError&) {
    result = -1;  // Tells libFuzzer to keep to inputs that can be read.
  }
  unlink(path.c_str());
  return result;
}
