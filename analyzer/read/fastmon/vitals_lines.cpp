#include "analyzer/read/fastmon/vitals_lines.h"

#include "analyzer/read/fastmon/fields.h"

namespace fastmon {
namespace {

template <typename Kind>
std::optional<Kind> parse_only_record(std::string_view text) {
  constexpr size_t kLongestLine = size_t{1} << 20;
  Kind record;
  const auto take = [&](std::string_view name, const ParsedLine& line) {
    return name == trace::kRecord<Kind>.name && trace::parse_fields(line.fields, record);
  };
  if (text.empty() || text.size() > kLongestLine || !trace::for_each_line(text, take)) return std::nullopt;
  return record;
}

}  // namespace

std::optional<Vitals> parse_vitals(std::string_view line) { return parse_only_record<Vitals>(line); }
std::optional<Heartbeat> parse_beat(std::string_view line) { return parse_only_record<Heartbeat>(line); }

}  // namespace fastmon
