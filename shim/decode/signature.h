// Reads the C++ in a kernel's name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fastmon/data_type.h"
#include "fastmon/demangle.h"

namespace fastmon::shim {

// "a::b<c, d<e>>(f)" has the name "b" and the arguments "c" and "d<e>".
struct Template {
  explicit Template(std::string_view text);

  std::string_view operator[](size_t index) const { return index < arguments.size() ? arguments[index] : ""; }

  std::string_view name;
  std::vector<std::string_view> arguments;
};

// The items of the list that `text` opens with a bracket.
std::vector<std::string_view> list_items(std::string_view text);

DataType type_named(std::string_view cpp_type);

// The leading digits of, say, "3ul"; 0 without any.
size_t leading_number(std::string_view text);

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace fastmon::shim
