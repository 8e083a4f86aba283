#include "shim/write/trace_encoder.h"

#include "analyzer/infer/format/summary_format.h"

namespace fastmon::shim {

void TraceEncoder::add_header(const ProcessInfo& process, const std::string& step_kernel) {
  begin_line(trace::kRecord<ProcessInfo>.name);
  add_field("format", std::string(trace::kFormat));
  add_field("version", trace::kVersion);
  add_field("fastmon", std::string(FASTMON_VERSION));
  add_field("base_unix_s", process.base_ns / trace::kSecondNs);
  add_fields(process);
  if (!step_kernel.empty()) add_field(trace::kStepKernelKey, step_kernel);
  end_line();
}

void TraceEncoder::add(const Event& event) {
  std::visit(
      [&]<typename Kind>(const Kind& record) {
        if constexpr (trace::Recorded<Kind>) {
          trace::Envelope envelope{event.time_ns, event.thread, event.device, event.phase};
          if constexpr (requires { record.start_ns; }) envelope.time_ns = record.start_ns;
          begin_line(trace::kRecord<Kind>.name);
          add_fields(envelope);
          add_fields(record, envelope.time_ns);
          end_line();
        }
      },
      event.what);
}

void TraceEncoder::add(const trace::Dropped& dropped) { add_record(dropped); }

void TraceEncoder::add_trailer(int64_t time_ns) {
  begin_line(trace::kTrailer);
  add_fields(trace::Envelope{.time_ns = time_ns});
  end_line();
}

}  // namespace fastmon::shim
