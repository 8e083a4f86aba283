#include "analyzer/render/export/perfetto/track_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <protozero/pbf_writer.hpp>

#include "analyzer/render/terminal/screen.h"

namespace fastmon {
namespace {

using Message = protozero::pbf_writer;

// Fields and values of perfetto_trace.proto, by message.
namespace trace_field {
constexpr uint32_t kPacket = 1;
}
namespace packet_field {
constexpr uint32_t kTimestamp = 8, kSequence = 10, kEvent = 11, kInterned = 12, kFlags = 13, kTrack = 60;
constexpr uint32_t kStateCleared = 1, kNeedsState = 2;
}  // namespace packet_field
namespace track_field {
constexpr uint32_t kUuid = 1, kName = 2, kProcess = 3, kParent = 5, kCounter = 8, kChildOrdering = 11,
                   kOrder = 12;
constexpr uint32_t kPid = 1, kProcessName = 6, kUnit = 3;
constexpr int32_t kExplicitOrder = 3, kBytes = 3;
}  // namespace track_field
namespace event_field {
constexpr uint32_t kAnnotation = 4, kType = 9, kNameId = 10, kTrack = 11, kCategory = 22, kCount = 30;
constexpr int32_t kBegin = 1, kEnd = 2, kInstant = 3, kCounter = 4;
}  // namespace event_field
namespace annotation_field {
constexpr uint32_t kInteger = 4, kDouble = 5, kName = 10, kTextId = 17;
}
namespace interned_field {
constexpr uint32_t kNames = 2, kTexts = 29, kId = 1, kText = 2;
}

void add_time(Message& packet, int64_t time_ns) {
  packet.add_uint64(packet_field::kTimestamp, static_cast<uint64_t>(std::max<int64_t>(time_ns, 0)));
}

Message start_event(Message& packet, TrackId track, int32_t type) {
  Message event(packet, packet_field::kEvent);
  event.add_enum(event_field::kType, type);
  event.add_uint64(event_field::kTrack, track);
  return event;
}

uint64_t intern(Message& interned, uint32_t field, std::unordered_map<std::string, uint64_t>& known,
                std::string_view text) {
  const auto [entry, fresh] = known.try_emplace(std::string(text), known.size() + 1);
  if (fresh) {
    Message item(interned, field);
    item.add_uint64(interned_field::kId, entry->second);
    item.add_string(interned_field::kText, printable(text));
  }
  return entry->second;
}

}  // namespace

template <typename Fill>
void TrackWriter::packet(Fill fill) {
  const bool first = buffer_.empty();
  buffer_.clear();
  {
    Message trace(buffer_);
    Message packet(trace, trace_field::kPacket);
    packet.add_uint32(packet_field::kSequence, 1);
    packet.add_uint32(packet_field::kFlags, first ? packet_field::kStateCleared : packet_field::kNeedsState);
    fill(packet);
  }
  std::fwrite(buffer_.data(), 1, buffer_.size(), out_);
}

template <typename Fill>
TrackId TrackWriter::describe(TrackId parent, Fill fill) {
  ++tracks_;
  packet([&](Message& packet) {
    Message track(packet, packet_field::kTrack);
    track.add_uint64(track_field::kUuid, tracks_);
    if (parent != 0) {
      track.add_uint64(track_field::kParent, parent);
      track.add_int32(track_field::kOrder, static_cast<int32_t>(tracks_));
    }
    fill(track);
  });
  return tracks_;
}

TrackId TrackWriter::add_process(int32_t pid, std::string_view name) {
  return describe(0, [&](Message& track) {
    track.add_enum(track_field::kChildOrdering, track_field::kExplicitOrder);
    Message process(track, track_field::kProcess);
    process.add_int32(track_field::kPid, pid);
    process.add_string(track_field::kProcessName, printable(name));
  });
}

TrackId TrackWriter::add_track(TrackId parent, std::string_view name) {
  return describe(parent, [&](Message& track) { track.add_string(track_field::kName, printable(name)); });
}

TrackId TrackWriter::add_byte_counter(TrackId parent, std::string_view name) {
  return describe(parent, [&](Message& track) {
    track.add_string(track_field::kName, printable(name));
    Message(track, track_field::kCounter).add_enum(track_field::kUnit, track_field::kBytes);
  });
}

void TrackWriter::named_event(TrackId track, int type, const TrackSlice& slice) {
  packet([&](Message& packet) {
    add_time(packet, slice.start_ns);
    std::string definitions;
    Message interned(definitions);
    {
      Message event = start_event(packet, track, type);
      event.add_string(event_field::kCategory, slice.category.data(), slice.category.size());
      event.add_uint64(event_field::kNameId, intern(interned, interned_field::kNames, names_, slice.name));
      for (const auto& [name, value] : slice.arguments) {
        Message annotation(event, event_field::kAnnotation);
        annotation.add_string(annotation_field::kName, name);
        if (const auto* number = std::get_if<int64_t>(&value))
          annotation.add_int64(annotation_field::kInteger, *number);
        if (const auto* number = std::get_if<double>(&value))
          annotation.add_double(annotation_field::kDouble, *number);
        if (const auto* text = std::get_if<std::string>(&value))
          annotation.add_uint64(annotation_field::kTextId,
                                intern(interned, interned_field::kTexts, texts_, *text));
      }
    }
    if (!definitions.empty()) packet.add_message(packet_field::kInterned, definitions);
  });
}

void TrackWriter::slice(TrackId track, const TrackSlice& slice) {
  named_event(track, event_field::kBegin, slice);
  packet([&](Message& packet) {
    add_time(packet, slice.end_ns);
    start_event(packet, track, event_field::kEnd);
  });
}

void TrackWriter::instant(TrackId track, const TrackSlice& slice) {
  named_event(track, event_field::kInstant, slice);
}

void TrackWriter::count(TrackId counter, int64_t time_ns, int64_t value) {
  packet([&](Message& packet) {
    add_time(packet, time_ns);
    start_event(packet, counter, event_field::kCounter).add_int64(event_field::kCount, value);
  });
}

void TrackLanes::add(const TrackSlice& slice) {
  auto place =
      std::ranges::find_if(places_, [&](const Place& lane) { return lane.free_from_ns <= slice.start_ns; });
  if (place == places_.end()) {
    const std::string name = places_.empty() ? name_ : fmt::format("{} ({})", name_, places_.size() + 1);
    place = places_.insert(place, {writer_.add_track(parent_, name), 0});
  }
  place->free_from_ns = slice.end_ns;
  writer_.slice(place->track, slice);
}

}  // namespace fastmon
