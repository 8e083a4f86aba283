#include "shim/write/trace_encoder.h"

#include <nlohmann/json.hpp>

#include "shim/write/trace_line.h"

namespace fastmon::shim {

void TraceEncoder::Line::spell(const std::string& text) {
  // Packed text is long, and has nothing to escape.
  const bool plain =
      std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
  const std::string quoted =
      plain ? '"' + text + '"'
            : nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  make_room(quoted.size());
  put(quoted);
}

void TraceEncoder::add_header(const ProcessInfo& process, const std::string& step_kernel) {
  Line line(*this, trace::kRecord<ProcessInfo>.name);
  line.add("format", std::string(trace::kFormat));
  line.add("version", trace::kVersion);
  line.add("fastmon", std::string(FASTMON_VERSION));
  line.add("base_unix_s", process.base_ns / trace::kSecondNs);
  line.add_fields(process);
  if (!step_kernel.empty()) line.add(trace::kStepKernelKey, step_kernel);
  line.end();
}

void TraceEncoder::add(const Event& event) {
  std::visit(
      [&]<typename Kind>(const Kind& record) {
        if constexpr (trace::Recorded<Kind>) {
          trace::Envelope envelope{event.time_ns, event.thread, event.device, event.phase};
          if constexpr (requires { record.start_ns; }) envelope.time_ns = record.start_ns;
          Line line(*this, trace::kRecord<Kind>.name);
          line.add_fields(envelope);
          line.add_fields(record, envelope.time_ns);
          line.end();
        }
      },
      event.what);
}

void TraceEncoder::add(const trace::Dropped& dropped) {
  Line line(*this, trace::kRecord<trace::Dropped>.name);
  line.add_fields(dropped);
  line.end();
}

void TraceEncoder::add_trailer(int64_t time_ns) {
  Line line(*this, trace::kTrailer);
  line.add_fields(trace::Envelope{.time_ns = time_ns});
  line.end();
}

}  // namespace fastmon::shim
