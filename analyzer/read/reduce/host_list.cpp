#include "analyzer/read/reduce/host_list.h"

#include <algorithm>
#include <charconv>
#include <cstdint>

namespace fastmon {
namespace {

// "08-11,20" as 08, 09, 10, 11 and 20.
std::vector<std::string> host_numbers(std::string_view ranges, size_t most) {
  std::vector<std::string> numbers;
  while (!ranges.empty()) {
    const std::string_view range = ranges.substr(0, ranges.find(','));
    ranges.remove_prefix(std::min(range.size() + 1, ranges.size()));
    uint32_t first = 0;
    const char* dash = std::from_chars(range.begin(), range.end(), first).ptr;
    uint32_t last = first;
    if (dash != range.end()) std::from_chars(dash + 1, range.end(), last);
    const auto digits = static_cast<size_t>(dash - range.begin());
    for (uint64_t number = first; number <= last && numbers.size() < most; ++number) {
      const std::string text = std::to_string(number);
      numbers.push_back(std::string(digits - std::min(digits, text.size()), '0') + text);
    }
  }
  return numbers;
}

// Takes one name, with its brackets, from the front of the list.
std::vector<std::string> take_hosts(std::string_view& list, size_t most) {
  std::vector<std::string> names(1);
  while (!list.empty() && list[0] != ',') {
    const size_t close = list[0] == '[' ? list.find(']') : list.npos;
    const std::string_view part =
        list.substr(0, close != list.npos ? close + 1 : list.find_first_of("[,", 1));
    list.remove_prefix(part.size());
    const std::vector<std::string> endings =
        close != list.npos ? host_numbers(part.substr(1, close - 1), most) : std::vector{std::string(part)};
    std::vector<std::string> longer;
    for (const std::string& name : names) {
      for (size_t i = 0; i < endings.size() && longer.size() < most; ++i) longer.push_back(name + endings[i]);
    }
    names = std::move(longer);
  }
  list.remove_prefix(list.empty() ? 0 : 1);
  return names;
}

}  // namespace

std::vector<std::string> expand_host_list(std::string_view list, size_t most) {
  std::vector<std::string> hosts;
  while (!list.empty() && hosts.size() < most)
    std::ranges::move(take_hosts(list, most - hosts.size()), std::back_inserter(hosts));
  return hosts;
}

}  // namespace fastmon
