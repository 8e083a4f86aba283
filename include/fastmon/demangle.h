// C++ symbols, such as kernels' names, made readable.
#pragma once

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace fastmon {

// Nothing for a name that is not mangled, is cut off, or is too long for the C++ library.
inline std::optional<std::string> try_demangle(const std::string& name) {
  if (!name.starts_with("_Z")) return std::nullopt;
  const std::unique_ptr<char, decltype(&std::free)> text(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), &std::free);
  return text ? std::optional<std::string>(text.get()) : std::nullopt;
}

// As GCC's demangler and Nsight Systems write them.
inline std::string without_anonymous_namespaces(std::string_view name) {
  std::string result;
  while (!name.empty()) {
    if (name.starts_with("(anonymous namespace)::") || name.starts_with("<unnamed>::")) {
      name.remove_prefix(name.find("::") + 2);
    } else {
      result += name.front();
      name.remove_prefix(1);
    }
  }
  return result;
}

// Without anonymous namespaces. A name that cannot be demangled comes back as it is.
inline std::string demangle(const std::string& name) {
  return without_anonymous_namespaces(try_demangle(name).value_or(name));
}

}  // namespace fastmon
