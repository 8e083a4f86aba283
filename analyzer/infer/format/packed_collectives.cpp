#include "analyzer/infer/format/packed_collectives.h"

#include <algorithm>
#include <protozero/buffer_string.hpp>
#include <protozero/varint.hpp>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "analyzer/infer/format/packed_text.h"
#include "analyzer/infer/hash.h"

namespace fastmon {
namespace {

void put(int64_t number, std::string& bytes) {
  protozero::add_varint_to_buffer(&bytes, protozero::encode_zigzag64(number));
}

int64_t checked(int64_t number, int64_t least = -trace::kLargestNumber,
                int64_t most = trace::kLargestNumber) {
  if (number < least || number > most) throw std::range_error("a packed number is out of its range");
  return number;
}

// Throws protozero::exception where a number is missing, and std::range_error.
class NumberReader {
 public:
  explicit NumberReader(std::string_view bytes) : next_(bytes.data()), end_(next_ + bytes.size()) {}

  int64_t take(int64_t least = -trace::kLargestNumber, int64_t most = trace::kLargestNumber) {
    return checked(protozero::decode_zigzag64(protozero::decode_varint(&next_, end_)), least, most);
  }

  template <typename Enum>
  Enum take_name() {
    return static_cast<Enum>(take(0, std::ssize(trace::kNames<Enum>) - 1));
  }

 private:
  const char *next_, *end_;
};

int64_t duration_of(const CollectiveRun& run) { return run.end_ns - run.start_ns; }

// Runs are numbered one after the other in each of these.
uint64_t lane_of(const CollectiveRun& run) {
  return run.peer < 0 ? run.communicator : hash_of(run.communicator, run.kind, run.peer);
}

uint64_t call_of(const CollectiveRun& run) {
  return hash_of(run.kind, run.type, run.communicator, run.peer, run.bytes);
}

// The rows repeat from layer to layer, which compression finds. Only what follows them is noise.
void put_rows(std::span<const CollectiveRun> runs, std::string& bytes) {
  std::unordered_map<uint64_t, int64_t> shortest, sequences;
  for (const CollectiveRun& run : runs) {
    int64_t& least = shortest.try_emplace(call_of(run), INT64_MAX).first->second;
    least = std::min(least, duration_of(run));
  }
  std::string noise;
  for (const CollectiveRun& run : runs) {
    int64_t& sequence = sequences[lane_of(run)];
    const int64_t least = shortest[call_of(run)];
    for (const int64_t number :
         {static_cast<int64_t>(run.kind), static_cast<int64_t>(run.type), int64_t{run.communicator},
          int64_t{run.peer}, run.bytes, run.sequence - sequence, least})
      put(number, bytes);
    sequence = run.sequence;
    put(duration_of(run) - least, noise);
  }
  bytes += noise;
}

// Leaves each run's duration in its end.
void take_rows(NumberReader& numbers, std::vector<CollectiveRun>& runs) {
  std::unordered_map<uint64_t, int64_t> sequences;
  for (CollectiveRun& run : runs) {
    run.kind = numbers.take_name<CollectiveKind>();
    run.type = numbers.take_name<DataType>();
    run.communicator = static_cast<uint32_t>(numbers.take(0, UINT32_MAX));
    run.peer = static_cast<int32_t>(numbers.take(INT32_MIN, INT32_MAX));
    run.bytes = numbers.take(-1, INT64_MAX);
    int64_t& sequence = sequences[lane_of(run)];
    run.sequence = sequence = checked(sequence + numbers.take(), -1);
    run.end_ns = numbers.take(0);
  }
  for (CollectiveRun& run : runs) run.end_ns += numbers.take(0);
}

// Ends and not starts, since all members finish together, and that is what aligns their hosts' clocks.
void put_ends(std::span<const CollectiveRun> runs, std::string& bytes) {
  const auto timed = [](const CollectiveRun& run) { return run.end_ns > run.start_ns; };
  const auto first = std::ranges::find_if(runs, timed);
  put(first == runs.end() ? 0 : first->end_ns, bytes);
  put(first == runs.end() ? 0 : std::find_if(runs.rbegin(), runs.rend(), timed)->end_ns, bytes);
}

void take_ends(NumberReader& numbers, std::vector<CollectiveRun>& runs) {
  const int64_t first_ns = numbers.take(), last_ns = numbers.take();
  const int64_t spacing_ns = (last_ns - first_ns) / (std::ssize(runs) - 1);
  std::optional<int64_t> earliest_ns;  // A long one must not reach back into the step before.
  for (CollectiveRun& run : runs) {
    if (run.end_ns == 0) continue;
    if (!earliest_ns) earliest_ns = first_ns - run.end_ns;
    run.start_ns = std::max(*earliest_ns, first_ns + spacing_ns * (&run - runs.data()) - run.end_ns);
    run.end_ns += run.start_ns;
  }
}

void put_starts(std::span<const CollectiveRun> runs, std::string& bytes) {
  int64_t previous_ns = 0;
  for (const CollectiveRun& run : runs) put(run.start_ns - std::exchange(previous_ns, run.start_ns), bytes);
}

void take_starts(NumberReader& numbers, std::vector<CollectiveRun>& runs) {
  int64_t previous_ns = 0;
  for (CollectiveRun& run : runs) {
    run.start_ns = previous_ns = checked(previous_ns + numbers.take());
    run.end_ns += run.start_ns;
  }
}

}  // namespace

std::string trace::CompactList<CollectiveRun>::encode(std::span<const CollectiveRun> runs) {
  std::string bytes;
  put(std::ssize(runs), bytes);
  put_rows(runs, bytes);
  runs.size() <= kMostWithStarts ? put_starts(runs, bytes) : put_ends(runs, bytes);
  return pack_text(bytes);
}

std::optional<std::vector<CollectiveRun>> trace::CompactList<CollectiveRun>::decode(
    std::string_view packed) try {
  constexpr int64_t kLeastBytesEach = 8;
  const std::optional<std::string> bytes = unpack_text(packed);
  if (!bytes) return std::nullopt;
  NumberReader numbers(*bytes);
  std::vector<CollectiveRun> runs(static_cast<size_t>(numbers.take(0, std::ssize(*bytes) / kLeastBytesEach)));
  take_rows(numbers, runs);
  runs.size() <= kMostWithStarts ? take_starts(numbers, runs) : take_ends(numbers, runs);
  return runs;
} catch (const protozero::exception&) {
  return std::nullopt;
} catch (const std::range_error&) {
  return std::nullopt;
}

}  // namespace fastmon
