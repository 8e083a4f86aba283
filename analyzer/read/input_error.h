#pragma once

#include <stdexcept>

namespace fastmon {

// Nothing could be read. The message names the cause and the remedy.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace fastmon
