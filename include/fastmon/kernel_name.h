// Takes a kernel's C++ name apart.
#pragma once

#include <string>
#include <string_view>

namespace fastmon {

struct ParsedKernelName {
  std::string demangled;
  std::string subject;    // The qualified function, or the kernel that a launcher such as CUTLASS's wraps.
  std::string arguments;  // The subject's template arguments.
};

ParsedKernelName parse_kernel_name(std::string_view name);

std::string shorten(const ParsedKernelName& name);

}  // namespace fastmon
