// The start of a trace: its header, and a line for every event until the first steps are over.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shim/thin/trace_store.h"
#include "shim/write/trace_encoder.h"

namespace fastmon::shim {

class RawSection {
 public:
  // Writes the header. With `full`, the first steps never end.
  RawSection(const ProcessInfo& process, const std::string& step_kernel, bool full, TraceStore& store);

  const std::string& header() const { return header_; }
  int64_t size() const { return store_.size() + std::ssize(lines_.text()); }

  void add(const Event& event);
  void add(const trace::Dropped& dropped) { lines_.add(dropped); }
  void write();

  // The host ended the first steps at that time.
  void first_steps_ended(int64_t time_ns);

  // Steps found by repetition alone are found late, when the section holds far more than the first.
  bool has_surplus() const;

  // The summaries begin here.
  void close();

  // Once they are there, so that the header never points at nothing.
  void point_header_at_end();

  // Takes out the surplus, if `wanted`. Gives the bytes freed, and adds the first steps' GPU times that went
  // with them to `times`.
  int64_t trim(bool wanted, TraceEncoder& times);

  // Of its last host event.
  int64_t end_ns() const { return end_.time_ns; }

  // Whether it has the launch.
  bool awaits(const GpuTime& time) const;

 private:
  struct Place {
    int64_t offset = 0, time_ns = 0;
    uint32_t launch = 0;
    size_t times = 0;
  };

  const std::string header_;
  const bool full_;
  TraceStore& store_;
  TraceEncoder lines_;
  Place end_;
  std::vector<Place> places_;  // Where it could end.
  std::optional<Place> first_steps_end_;
  std::vector<std::pair<int16_t, GpuTime>> times_;  // With their devices.
  bool multiplies_ = false, can_change_ = false;
};

}  // namespace fastmon::shim
