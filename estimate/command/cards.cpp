#include "estimate/command/cards.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "fastmon/gpu_table.h"

namespace fastmon {
namespace {

using Words = std::vector<std::string>;

bool has(const Words& words, std::string_view word) { return std::ranges::find(words, word) != words.end(); }

// In lower case, without the brand.
Words words_of(std::string_view name) {
  std::string text;
  for (const char letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    text += letter == '-' || letter == '_' ? ' ' : static_cast<char>(std::tolower(code));
    if (text.ends_with("rtx")) text += ' ';
  }
  Words words;
  std::istringstream stream(text);
  for (std::string word; stream >> word;) {
    if (word != "nvidia" && word != "tesla" && word != "geforce") words.push_back(word);
  }
  return words;
}

bool is_sxm(const Words& words) { return !has(words, "pcie") && !has(words, "nvl"); }

bool matches(const Words& asked, const GpuSpec& card) {
  Words words = words_of(card.name);
  const auto model = std::ranges::find_if(
      words, [](const std::string& word) { return word.find_first_of("0123456789") != std::string::npos; });
  if (!has(asked, *model)) return false;
  if (is_sxm(words)) words.insert(words.end(), {"sxm", card.compute_major == 9 ? "sxm5" : "sxm"});
  for (const char* unit : {"", "g", "gb"}) words.push_back(std::to_string(card.memory_gb) + unit);
  return std::ranges::all_of(asked, [&](const std::string& word) { return has(words, word); });
}

// A short name means the card that clusters have: SXM, the plain model, and the larger of its sizes.
auto preference(const GpuSpec& card) {
  const Words words = words_of(card.name);
  return std::tuple(is_sxm(words), -std::ssize(words), card.memory_gb);
}

}  // namespace

std::string card_named(std::string_view name) {
  const Words asked = words_of(name);
  const GpuSpec* best = nullptr;
  std::string choices;
  for (const GpuSpec& card : kGpus) {
    if (words_of(card.name) == asked) return std::string(card.name);
    if (matches(asked, card) && (best == nullptr || preference(card) > preference(*best))) best = &card;
    choices +=
        fmt::format("\n  {:<18} {}", fmt::format("{}", fmt::join(words_of(card.name), "-")), card.name);
  }
  if (best != nullptr) return std::string(best->name);
  throw std::invalid_argument(fmt::format(
      "unknown card \"{}\". The choices are these, or a part such as H100 or a100-40gb:{}", name, choices));
}

}  // namespace fastmon
