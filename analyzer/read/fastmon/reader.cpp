#include "analyzer/read/fastmon/reader.h"

#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <utility>

#include "analyzer/read/input_error.h"
#include "fastmon/trace_format.h"

namespace fastmon {
namespace {

using simdjson::dom::element;
using simdjson::dom::object;

constexpr size_t kLongestLine = size_t{4} << 20;
constexpr int64_t kLargestNumber = int64_t{1} << 56;  // Leaves inference room to add.
constexpr KernelId kMostKernels = KernelId{1} << 20;
constexpr int64_t kLatestUnixSecond = int64_t{1} << 32;

// Each parse() is false for a value of the wrong type or range.
bool parse(element json, bool& value) { return json.get(value) == simdjson::SUCCESS; }

bool parse(element json, std::string& value) {
  std::string_view text;
  if (json.get(text) != simdjson::SUCCESS) return false;
  value = text;
  return true;
}

bool parse(element json, uint64_t& value) {
  std::string_view text;
  if (json.get(text) != simdjson::SUCCESS) return false;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, 16);
  return error == std::errc{} && end == text.end();
}

template <std::integral Integer>
bool parse(element json, Integer& value) {
  int64_t number = 0;
  if (json.get(number) != simdjson::SUCCESS || !std::in_range<Integer>(number)) return false;
  value = static_cast<Integer>(number);
  return number > -kLargestNumber && number < kLargestNumber;
}

template <typename Integer>
bool parse(element json, std::optional<Integer>& value) {
  return parse(json, value.emplace());
}

// A name from a later version leaves the default.
template <typename Enum>
requires std::is_enum_v<Enum>
bool parse(element json, Enum& value) {
  std::string_view text;
  if (json.get(text) != simdjson::SUCCESS) return false;
  const auto& names = trace::kNames<Enum>;
  const auto found = std::find(names.begin(), names.end(), text);
  if (found != names.end()) value = static_cast<Enum>(found - names.begin());
  return true;
}

bool parse(element json, std::array<int32_t, 5>& sizes) {
  simdjson::dom::array items;
  if (json.get(items) != simdjson::SUCCESS || items.size() > sizes.size()) return false;
  int32_t* size = sizes.data();
  for (const element item : items) {
    if (!parse(item, *size++)) return false;
  }
  return true;
}

bool parse(element json, std::vector<Operand>& operands) {
  simdjson::dom::array rows;
  if (json.get(rows) != simdjson::SUCCESS) return false;
  operands.reserve(rows.size());
  for (const element row : rows) {
    simdjson::dom::array items;
    if (row.get(items) != simdjson::SUCCESS) return false;
    Operand& operand = operands.emplace_back();
    auto item = items.begin();
    bool good = true;
    trace::for_each_field<Operand>([&](const auto& field) {
      if (item == items.end()) return;
      good &= parse(*item, operand.*field.member);
      ++item;
    });
    if (!good || operand.elements < 0) return false;
  }
  return true;
}

template <typename Kind>
bool parse_fields(object line, Kind& record) {
  bool good = true;
  for (const auto pair : line) {
    trace::for_each_field<Kind>([&](const auto& field) {
      if (field.key == pair.key) good &= parse(pair.value, record.*field.member);
    });
  }
  return good;
}

// Whether the factors are sizes whose product a FLOP count can hold.
bool countable(std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    if (factor < 0 || __builtin_mul_overflow(product, std::max<int64_t>(factor, 1), &product)) return false;
  }
  return product < kLargestNumber;
}

bool plausible(const auto&) { return true; }
bool plausible(const KernelName& name) { return name.kernel < kMostKernels; }
bool plausible(const Launch& launch) { return launch.kernel < kMostKernels && launch.size >= 0; }
bool plausible(const GpuTime& time) { return time.kernel < kMostKernels && time.end_ns >= time.start_ns; }
bool plausible(const Gemm& gemm) { return countable({gemm.m, gemm.n, gemm.k, gemm.batch}); }
bool plausible(const Operands& given) { return given.lists > 0 && given.tensors.size() % given.lists == 0; }
bool plausible(const Communicator& group) { return group.size >= 0 && group.rank < std::max(group.size, 1); }

bool plausible(const Attention& a) {
  return countable({a.batch, a.heads, a.queries, a.keys, std::max(a.head_size, a.value_head_size)}) &&
         countable({a.key_heads, a.head_size, a.value_head_size});
}

bool plausible(const Convolution& convolution) {
  const auto& [n, c, depth, height, width] = convolution.output;
  const auto& filter = convolution.filter;
  return filter[0] > 0 && countable({n, c, depth, height, width, filter[1], filter[2], filter[3], filter[4]});
}

bool is_header(object line) {
  std::string_view format;
  return line["format"].get(format) == simdjson::SUCCESS && format == trace::kFormat;
}

std::optional<ProcessInfo> parse_header(object line) {
  ProcessInfo process;
  int64_t base_s = 0;
  if (!parse_fields(line, process) || line["base_unix_s"].get(base_s) != simdjson::SUCCESS) return {};
  if (base_s < 0 || base_s > kLatestUnixSecond) return {};
  if (process.rank.value_or(0) < 0 || process.world_size.value_or(1) < 1) return {};
  process.base_ns = base_s * trace::kSecondNs;
  return process;
}

class TraceReader {
 public:
  TraceReader(const std::string& path, EventSink& sink) : path_(path), sink_(sink) {}

  // `text` lies in a buffer with simdjson's padding. The last line of a file may be cut short.
  void read_line(std::string_view text, bool last) {
    ++line_number_;
    if (text.find_first_not_of(" \t\r") == std::string_view::npos) return;
    object line;
    const bool is_object = parser_.parse(text.data(), text.size(), false).get(line) == simdjson::SUCCESS;
    std::string_view name;
    if (is_object && line[trace::kRecordKey].get(name) == simdjson::SUCCESS && begun_ &&
        name != trace::kRecord<ProcessInfo>.name) {
      if (!read_record(name, line)) skip_line();
    } else if (is_object && is_header(line)) {
      begin(line);
    } else if (!begun_) {
      throw InputError("it does not start with the whole header of a fastmon trace");
    } else if (!last) {
      skip_line();
    }
  }

  void skip_line() {
    if (damaged_lines_++ == 0) first_damaged_line_ = line_number_;
  }

  void finish(const std::string& damage) {
    if (!begun_) throw InputError(damage.empty() ? "it is empty" : damage);
    end_process(damage);
  }

 private:
  void begin(object line) {
    int64_t version = 0;
    if (line["version"].get(version) == simdjson::SUCCESS && version > trace::kVersion) {
      throw InputError("it has trace format " + std::to_string(version) + " and this fastmon reads up to " +
                       std::to_string(trace::kVersion) + "; use a newer fastmon");
    }
    std::optional<ProcessInfo> process = parse_header(line);
    if (!process) throw InputError("its header is damaged");
    if (begun_) end_process({});
    process->path = path_;
    sink_.begin(*process);
    begun_ = true;
  }

  void end_process(const std::string& damage) {
    if (dropped_ != trace::Dropped{}) notify(trace::notice_of(dropped_));
    if (damaged_lines_ > 0) {
      notify({"damaged_lines",
              path_ + " has " + std::to_string(damaged_lines_) + " damaged line(s), the first at line " +
                  std::to_string(first_damaged_line_) + "; they were skipped, so counts may be too low"});
    }
    if (!ended_ || !damage.empty()) {
      const std::string cause =
          damage.empty() ? "the job was killed or still runs, or the copy is partial" : damage;
      notify({"cut_off", path_ + " is cut off (" + cause + "); the report covers what it holds"});
    }
    ended_ = false;
    dropped_ = {};
    damaged_lines_ = 0;
  }

  void notify(Notice notice) { sink_.add({.time_ns = latest_ns_, .what = std::move(notice)}); }

  bool read_record(std::string_view name, object line) {
    if (name == trace::kRecord<trace::Dropped>.name) return parse_fields(line, dropped_);
    if (name == trace::kTrailer) ended_ = true;
    return read_event(name, line, std::type_identity<decltype(Event::what)>{});
  }

  // A record from a later version matches no kind, and is passed over.
  template <typename... Kinds>
  bool read_event(std::string_view name, object line, std::type_identity<std::variant<Kinds...>>) {
    bool good = true;
    const auto read_if_named = [&]<typename Kind>(std::type_identity<Kind>) {
      if constexpr (trace::Recorded<Kind>) {
        if (name != trace::kRecord<Kind>.name) return false;
        good = read_event<Kind>(line);
        return true;
      }
      return false;
    };
    static_cast<void>((read_if_named(std::type_identity<Kinds>{}) || ...));
    return good;
  }

  template <typename Kind>
  bool read_event(object line) {
    trace::Envelope envelope;
    Kind record;
    if (!parse_fields(line, envelope) || !parse_fields(line, record) || envelope.device < -1) return false;
    if constexpr (requires { record.start_ns; }) record.start_ns = envelope.time_ns;
    if constexpr (requires { record.end_ns; }) record.end_ns += envelope.time_ns;
    if (!plausible(record)) return false;
    latest_ns_ = std::max(latest_ns_, envelope.time_ns);
    sink_.add({envelope.time_ns, envelope.thread, envelope.device, envelope.phase, std::move(record)});
    return true;
  }

  const std::string& path_;
  EventSink& sink_;
  simdjson::dom::parser parser_;
  bool begun_ = false, ended_ = false;
  trace::Dropped dropped_;
  int64_t line_number_ = 0, damaged_lines_ = 0, first_damaged_line_ = 0;
  int64_t latest_ns_ = 0;
};

}  // namespace

std::optional<ProcessInfo> read_fastmon_header(std::string_view head) {
  head.remove_prefix(std::min(head.find_first_not_of(" \t\r\n"), head.size()));
  const simdjson::padded_string first(head.substr(0, head.find('\n')));
  simdjson::dom::parser parser;
  object line;
  if (parser.parse(first).get(line) != simdjson::SUCCESS || !is_header(line)) return {};
  // Reading the file says what is wrong with a header that cannot be used.
  return parse_header(line).value_or(ProcessInfo{});
}

void read_fastmon_trace(ByteStream& in, const std::string& path, EventSink& sink) {
  TraceReader reader(path, sink);
  size_t capacity = size_t{64} << 10;
  std::vector<char> buffer(capacity + simdjson::SIMDJSON_PADDING);
  std::string_view rest;
  for (bool more = true; more;) {
    if (!rest.empty()) std::memmove(buffer.data(), rest.data(), rest.size());
    size_t held = rest.size();
    if (held == kLongestLine) {
      // Such as the run of zeros that a crashed file system leaves.
      reader.skip_line();
      held = 0;
    } else if (held == capacity) {
      capacity *= 2;
      buffer.resize(capacity + simdjson::SIMDJSON_PADDING);
    }
    const size_t got = in.read(buffer.data() + held, capacity - held);
    more = held + got == capacity;
    rest = {buffer.data(), held + got};
    for (size_t end = rest.find('\n'); end != std::string_view::npos; end = rest.find('\n')) {
      reader.read_line(rest.substr(0, end), false);
      rest.remove_prefix(end + 1);
    }
  }
  reader.read_line(rest, true);
  reader.finish(in.damage());
}

}  // namespace fastmon
