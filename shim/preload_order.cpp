#include "shim/preload_order.h"

#include <atomic>
#include <thread>

#include "fastmon/trace_list.h"
#include "shim/capture/cupti.h"
#include "shim/loader/scope.h"
#include "shim/log.h"
#include "shim/session.h"
#include "shim/thread.h"
#include "shim/write/launch.h"

namespace fastmon::shim {

void say_not_preloaded() {
  read_settings();
  remember_stderr();
  prepare_log();
  static constinit std::atomic<bool> said{false};
  // On the job's thread, a closed or full stderr would end or stop the job.
  start_thread("fastmon", [launch = read_launch({})] {
    contained([&] {
      set_log_rank(launchers_rank(launch).value_or(0));
      log_warning(
          "this process is not recorded, since LD_PRELOAD was unset or replaced before it started; add to "
          "that "
          "variable instead (LD_PRELOAD=$LD_PRELOAD:LIBRARY), or set FASTMON_DISABLE=1 to leave fastmon out");
      add_to_trace_list(trace_lists_of(launch), trace_list::kNotPreloaded);
    });
    said = true;
  });
  for (int waited_ms = 0; !said && waited_ms < 1000; ++waited_ms)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

bool check_preload_order() {
  constexpr const char* kCause = " stands ahead of fastmon in LD_PRELOAD";
  constexpr const char* kRemedy = "put libfastmon.so first";
  std::string ahead, lost;
  for (const auto& [library, work] : {std::pair{"libcublas.so", "GEMM shapes"},
                                      {"libcublasLt.so", "cuBLASLt's GEMM shapes"},
                                      {"libcudnn.so", "convolutions and cuDNN attention"},
                                      {"libnccl.so", "collectives"}}) {
    const char* file = library_ahead_of_shim(library);
    if (file == nullptr) continue;
    if (ahead.empty()) ahead = file;
    lost.append(lost.empty() ? "" : ", ").append(work);
  }
  if (!ahead.empty())
    report_loss("preload_order", ahead + kCause + ", so these are lost: " + lost + "; " + kRemedy);
  const char* cupti_file = library_ahead_of_shim("libcupti.so");
  if (cupti_file != nullptr) report_no_cupti("no_cupti", std::string(cupti_file) + kCause, kRemedy);
  return cupti_file == nullptr;
}

}  // namespace fastmon::shim
