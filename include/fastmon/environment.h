#pragma once

#include <cstdlib>
#include <string>

namespace fastmon {

// A variable that is empty counts as not set.
inline std::string environment(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

}  // namespace fastmon
