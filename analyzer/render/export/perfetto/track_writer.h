// Perfetto's own format: a stream of packets that describe tracks and put events on them.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

namespace fastmon {

using TrackId = uint64_t;
using SliceArguments = std::vector<std::pair<std::string, std::variant<int64_t, double, std::string>>>;

struct TrackSlice {
  int64_t start_ns = 0, end_ns = 0;
  std::string_view category, name;
  SliceArguments arguments;
};

// Tracks are shown in the order in which they are added.
class TrackWriter {
 public:
  explicit TrackWriter(std::FILE* out) : out_(out) {}

  TrackId add_process(int32_t pid, std::string_view name);
  TrackId add_track(TrackId parent, std::string_view name);  // Parent 0: of the whole trace.
  TrackId add_byte_counter(TrackId parent, std::string_view name);

  // A track's slices must come in order, and may not overlap.
  void slice(TrackId track, const TrackSlice& slice);
  void instant(TrackId track, const TrackSlice& slice);
  void count(TrackId counter, int64_t time_ns, int64_t value);

 private:
  template <typename Fill>
  void packet(Fill fill);
  template <typename Fill>
  TrackId describe(TrackId parent, Fill fill);
  void named_event(TrackId track, int type, const TrackSlice& slice);

  std::FILE* out_;
  std::string buffer_;
  TrackId tracks_ = 0;
  std::unordered_map<std::string, uint64_t> names_, texts_;  // Each is written once, then by its number.
};

// Perfetto expects a track's slices to nest, so one that overlaps its predecessor moves to a track beside it.
class TrackLanes {
 public:
  TrackLanes(TrackWriter& writer, TrackId parent, std::string name)
      : writer_(writer), parent_(parent), name_(std::move(name)) {}

  // In order of start.
  void add(const TrackSlice& slice);

 private:
  struct Place {
    TrackId track;
    int64_t free_from_ns;
  };

  TrackWriter& writer_;
  TrackId parent_;
  std::string name_;
  std::vector<Place> places_;
};

}  // namespace fastmon
