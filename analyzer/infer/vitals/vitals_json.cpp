#include "analyzer/infer/vitals/vitals_json.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <tuple>

#include "fastmon/trace_format.h"

// As everywhere in a trace, names stay once they are released, and a field at its default is left out.
// clang-format off
namespace fastmon::trace {

template <> inline constexpr auto kRecord<RunPosition> = Record{"",
    Field{"t", &RunPosition::time_ns}, Field{"step", &RunPosition::step}, Field{"ph", &RunPosition::phase}};

template <> inline constexpr auto kRecord<RecentOperation> = Record{"",
    Field{"t", &RecentOperation::time_ns}, Field{"text", &RecentOperation::text},
    Field{"repeats", &RecentOperation::repeats}};

template <> inline constexpr auto kRecord<CollectiveCall> = Record{"",
    Field{"kind", &CollectiveCall::kind}, Field{"type", &CollectiveCall::type},
    Field{"peer", &CollectiveCall::peer}, Field{"count", &CollectiveCall::count}};

template <> inline constexpr auto kRecord<CollectiveQueue> = Record{"",
    Field{"hash", &CollectiveQueue::hash}, Field{"rank", &CollectiveQueue::rank},
    Field{"size", &CollectiveQueue::size}, Field{"peer", &CollectiveQueue::peer},
    Field{"receives", &CollectiveQueue::receives}, Field{"joined", &CollectiveQueue::joined_ns},
    Field{"enqueued", &CollectiveQueue::enqueued}, Field{"finished", &CollectiveQueue::finished},
    Field{"calls", &CollectiveQueue::calls}, Field{"latest", &CollectiveQueue::latest}};

template <> inline constexpr auto kRecord<CallError> = Record{"",
    Field{"at", &CallError::at}, Field{"call", &CallError::call}, Field{"name", &CallError::name},
    Field{"code", &CallError::code}, Field{"nccl", &CallError::nccl}, Field{"survived", &CallError::survived},
    Field{"hash", &CallError::communicator}, Field{"launches", &CallError::launches_in_flight},
    Field{"in_flight", &CallError::in_flight}, Field{"timed", &CallError::timed}};

template <> inline constexpr auto kRecord<OomState> = Record{"",
    Field{"at", &OomState::at}, Field{"n", &OomState::requested_bytes},
    Field{"live", &OomState::allocated_bytes}, Field{"held", &OomState::reserved_bytes},
    Field{"device", &OomState::device_bytes}, Field{"split", &OomState::split},
    Field{"survived", &OomState::survived}};

template <> inline constexpr auto kRecord<WitnessedEnd> = Record{"",
    Field{"pid", &WitnessedEnd::pid}, Field{"t", &WitnessedEnd::time_ns},
    Field{"status", &WitnessedEnd::wait_status}};

template <> inline constexpr auto kRecord<Heartbeat> = Record{kBeatRecord,
    Field{"machine", &Heartbeat::machine}, Field{"pid", &Heartbeat::pid},
    Field{"ticks", &Heartbeat::start_ticks}, Field{"started", &Heartbeat::started_ns},
    Field{"t", &Heartbeat::time_ns},
    Field{"period", &Heartbeat::period_ns}, Field{"seen", &Heartbeat::seen_ns}, Field{"life", &Heartbeat::life},
    Field{"exit_code", &Heartbeat::exit_code}, Field{"forked", &Heartbeat::forked},
    Field{"witnessed", &Heartbeat::witnessed}};

template <> inline constexpr auto kRecord<Vitals> = Record{kVitalsRecord,
    Field{"beat", &Vitals::heartbeat}, Field{"dev", &Vitals::device}, Field{"last", &Vitals::last},
    Field{"step_ns", &Vitals::step_ns}, Field{"operations", &Vitals::operations},
    Field{"blocked_in", &Vitals::blocked_in}, Field{"blocked_since", &Vitals::blocked_since_ns},
    Field{"aborted", &Vitals::aborted_ns}, Field{"left", &Vitals::left_communicators},
    Field{"queues", &Vitals::queues}, Field{"exact", &Vitals::counts_exact},
    Field{"all_queues", &Vitals::all_queues}, Field{"timed", &Vitals::timed}, Field{"error", &Vitals::error},
    Field{"shortage", &Vitals::oom}};

template <> inline constexpr auto kNames<Life> = names("unknown", "alive", "frozen", "exited", "dead");

}  // namespace fastmon::trace
// clang-format on

namespace fastmon {
namespace {

using Tree = nlohmann::json;

constexpr int64_t kMicrosecondNs = 1000;

// Spelled in place, as the heartbeat is written a hundred times a second.
class JsonLineWriter {
 public:
  template <trace::Recorded Kind>
  std::string line(const Kind& record) {
    text_.append("{\"").append(trace::kRecordKey).append("\":\"").append(trace::kRecord<Kind>.name) += "\",";
    fields(record);
    close('}');
    return std::move(text_);
  }

 private:
  template <typename Kind>
  void fields(const Kind& record) {
    [[maybe_unused]] static const Kind defaults{};
    trace::for_each_field<Kind>([&](const auto& field) {
      if (is_default(record.*field.member, defaults.*field.member)) return;
      text_.append("\"").append(field.key).append("\":");
      spell(record.*field.member);
      text_ += ',';
    });
  }

  template <typename Value>
  static bool is_default(const Value& value, const Value& standard) {
    if constexpr (requires { value.has_value(); }) return !value.has_value();
    if constexpr (requires { value.empty(); }) return value.empty();
    if constexpr (std::is_scalar_v<Value>) return value == standard;
    return false;
  }

  void close(char bracket) {
    if (text_.back() == ',') text_.pop_back();
    text_ += bracket;
  }

  void spell(bool value) { text_ += value ? "true" : "false"; }
  void spell(std::signed_integral auto number) { text_ += std::to_string(number); }
  void spell(const std::string& text) {
    text_ += Tree(text).dump(-1, ' ', false, Tree::error_handler_t::replace);
  }

  void spell(uint64_t hash) {
    char digits[16];
    text_.append("\"").append(digits, std::to_chars(digits, std::end(digits), hash, 16).ptr) += '"';
  }

  template <typename Enum>
  requires std::is_enum_v<Enum>
  void spell(Enum value) {
    text_.append("\"").append(trace::kNames<Enum>[static_cast<size_t>(value)]) += '"';
  }

  template <typename Value>
  void spell(const std::optional<Value>& value) {
    if (value) spell(*value);
  }

  template <trace::Recorded Kind>
  void spell(const Kind& record) {
    text_ += '{';
    fields(record);
    close('}');
  }

  template <std::ranges::range List>
  void spell(const List& items) {
    text_ += '[';
    for (const auto& item : items) {
      spell(item);
      text_ += ',';
    }
    close(']');
  }

  // Three numbers for each: microseconds and steps since the one before, and its call.
  void spell(const std::vector<EnqueuedCall>& entries) {
    std::vector<int64_t> numbers;
    EnqueuedCall before{.step = 0};
    for (const EnqueuedCall& entry : entries) {
      numbers.insert(numbers.end(), {entry.time_ns / kMicrosecondNs - before.time_ns / kMicrosecondNs,
                                     entry.step - before.step, entry.call});
      before = entry;
    }
    spell(numbers);
  }

  std::string text_;
};

void require(bool condition) {
  if (!condition) throw std::invalid_argument("damaged vitals");
}

// Each throws on a value of the wrong type or range.
struct Parser {
  static constexpr int64_t kLargest = int64_t{1} << 56;  // Leaves room to add.

  static void parse(const Tree& json, bool& value) { json.get_to(value); }
  static void parse(const Tree& json, std::string& value) { json.get_to(value); }

  template <std::signed_integral Integer>
  static void parse(const Tree& json, Integer& value) {
    require(json.is_number_integer());
    const auto number = json.get<int64_t>();
    require(std::in_range<Integer>(number) && number > -kLargest && number < kLargest);
    value = static_cast<Integer>(number);
  }

  static void parse(const Tree& json, uint64_t& hash) {
    const auto& text = json.get_ref<const std::string&>();
    require(std::from_chars(text.data(), text.data() + text.size(), hash, 16).ec == std::errc{});
  }

  // A name from a later version leaves the default.
  template <typename Enum>
  requires std::is_enum_v<Enum>
  static void parse(const Tree& json, Enum& value) {
    const auto& names = trace::kNames<Enum>;
    const auto found = std::find(names.begin(), names.end(), json.get_ref<const std::string&>());
    if (found != names.end()) value = static_cast<Enum>(found - names.begin());
  }

  template <typename Value>
  static void parse(const Tree& json, std::optional<Value>& value) {
    parse(json, value.emplace());
  }

  template <trace::Recorded Kind>
  static void parse(const Tree& json, Kind& record) {
    require(json.is_object());
    trace::for_each_field<Kind>([&](const auto& field) {
      if (const auto found = json.find(field.key); found != json.end()) parse(*found, record.*field.member);
    });
  }

  template <typename Item>
  static void parse(const Tree& json, std::vector<Item>& items) {
    require(json.is_array());
    items.reserve(json.size());
    for (const Tree& item : json) parse(item, items.emplace_back());
  }

  static void parse(const Tree& json, MemorySplit& split) {
    require(json.is_array());
    for (size_t i = 0; i < split.size(); ++i) parse(json.at(i), split[i]);
  }

  static void parse(const Tree& json, std::vector<EnqueuedCall>& entries) {
    std::vector<int64_t> numbers;
    parse(json, numbers);
    entries.reserve(numbers.size() / 3);
    int64_t microseconds = 0, step = 0;
    for (size_t i = 0; i + 2 < numbers.size(); i += 3) {
      microseconds += numbers[i];
      step += numbers[i + 1];
      require(std::abs(microseconds) < kLargest / kMicrosecondNs && std::in_range<int32_t>(step));
      entries.push_back(
          {microseconds * kMicrosecondNs, static_cast<int32_t>(step), static_cast<uint32_t>(numbers[i + 2])});
    }
  }
};

template <typename Kind>
std::optional<Kind> parse_line(std::string_view line) {
  constexpr size_t kLongestLine = size_t{1} << 20;
  try {
    require(line.size() <= kLongestLine);
    Kind record;
    Parser::parse(Tree::parse(line), record);
    return record;
  } catch (const std::exception&) {
    return {};
  }
}

bool is_consistent(const CollectiveQueue& queue) {
  return queue.rank < queue.size && queue.peer < queue.size && std::ssize(queue.latest) <= queue.enqueued &&
         std::ranges::all_of(queue.latest,
                             [&](const EnqueuedCall& entry) { return entry.call < queue.calls.size(); });
}

}  // namespace

std::string vitals_line(const Vitals& vitals) { return JsonLineWriter().line(vitals); }
std::string beat_line(const Heartbeat& heartbeat) { return JsonLineWriter().line(heartbeat); }

std::optional<Vitals> parse_vitals(std::string_view line) {
  std::optional<Vitals> vitals = parse_line<Vitals>(line);
  if (vitals && !std::ranges::all_of(vitals->queues, is_consistent)) return {};
  return vitals;
}

std::optional<Heartbeat> parse_beat(std::string_view line) { return parse_line<Heartbeat>(line); }

}  // namespace fastmon
