#include "shim/tail/signs.h"

#include <cuda.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "shim/record/recorder.h"
#include "shim/session.h"

namespace fastmon::shim {

constinit Signs signs;

namespace {

// cuda.h says of each that the process must be relaunched.
constexpr auto kSticky = std::to_array<int>(
    {CUDA_ERROR_ECC_UNCORRECTABLE, CUDA_ERROR_NVLINK_UNCORRECTABLE, CUDA_ERROR_CONTAINED,
     CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_TIMEOUT, CUDA_ERROR_ASSERT,
     CUDA_ERROR_HARDWARE_STACK_ERROR, CUDA_ERROR_ILLEGAL_INSTRUCTION, CUDA_ERROR_MISALIGNED_ADDRESS,
     CUDA_ERROR_INVALID_ADDRESS_SPACE, CUDA_ERROR_INVALID_PC, CUDA_ERROR_LAUNCH_FAILED,
     CUDA_ERROR_TENSOR_MEMORY_LEAK, CUDA_ERROR_EXTERNAL_DEVICE});

struct Failures {
  std::mutex mutex;
  std::vector<FailedCall> calls;
  std::atomic<bool> sticky{false};
};

Failures& failures() {
  static Failures instance;
  return instance;
}

void wait_until_saved(uint32_t number) {
  using std::chrono::steady_clock;
  const auto deadline = steady_clock::now() + std::chrono::milliseconds(250);
  while (signs.errors_saved.load() < number && is_recording() && steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void note(FailedCall failed) {
  constexpr size_t kMostWaiting = 8;
  constexpr uint32_t kMostAwaited = 4;
  if (!is_recording() || signs.exit_code.load() != Signs::kNoExit) return;
  contained([&] {
    failed.unix_ns = unix_ns();
    uint32_t number = 0;
    {
      const std::lock_guard lock(failures().mutex);
      if (failures().calls.size() >= kMostWaiting) return;
      failures().calls.push_back(failed);
      number = ++signs.errors_noted;
    }
    // A job may well recover from the others.
    if (number <= (failed.fatal || failed.nccl ? kMostAwaited : 1)) wait_until_saved(number);
  });
}

}  // namespace

void note_cuda_result(const char* call, int code, int device) {
  // A refused allocation is a record of its own, and libraries free what they hold after the driver has gone.
  constexpr auto kBenign = std::to_array<int>({CUDA_SUCCESS, CUDA_ERROR_NOT_READY, CUDA_ERROR_OUT_OF_MEMORY,
                                               CUDA_ERROR_DEINITIALIZED, CUDA_ERROR_CONTEXT_IS_DESTROYED,
                                               CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE});
  if (std::ranges::count(kBenign, code) > 0) return;
  const bool sticky = std::ranges::count(kSticky, code) > 0;
  // Every later call returns it again.
  if (sticky && failures().sticky.exchange(true)) return;
  note({call, code, false, sticky, device, 0, 0});
}

void note_nccl_result(const char* call, int code, int device, uint32_t communicator) {
  if (code == ncclSuccess || code == ncclInProgress || failures().sticky.load()) return;
  note({call, code, true, false, device, communicator, 0});
}

std::vector<FailedCall> take_failed_calls() {
  const std::lock_guard lock(failures().mutex);
  return std::exchange(failures().calls, {});
}

}  // namespace fastmon::shim
