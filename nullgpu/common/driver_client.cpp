#include "nullgpu/common/driver_client.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "nullgpu/common/settings.h"

namespace nullgpu {
namespace {

constexpr double kShareOfPeak = 0.7;
constexpr double kMemoryBytesPerSecond = 1.5e12;
constexpr double kKernelStartSeconds = 2e-6;
constexpr int kInsufficientDriver = 35;  // cudaErrorInsufficientDriver

void* driver_library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library;
}

Driver* load_driver() {
  if (driver_library() == nullptr) return nullptr;
  auto* get_table =
      reinterpret_cast<decltype(&cuGetExportTable)>(dlsym(driver_library(), "cuGetExportTable"));
  const void* table = nullptr;
  if (get_table == nullptr || get_table(&table, &Driver::kExportTableId) != CUDA_SUCCESS) return nullptr;
  return static_cast<Driver*>(const_cast<void*>(table));
}

int fail_without_driver() { return kInsufficientDriver; }

}  // namespace

Driver* find_driver() {
  static Driver* const driver = load_driver();
  return driver;
}

void* find_driver_entry(const char* symbol) {
  void* entry = find_driver() != nullptr ? dlsym(driver_library(), symbol) : nullptr;
  return entry != nullptr ? entry : reinterpret_cast<void*>(&fail_without_driver);
}

CUresult ensure_context() {
  if (find_driver() != nullptr && find_driver()->current_context() != nullptr) return CUDA_SUCCESS;
  CUcontext context = nullptr;
  CUresult status = DRIVER(cuInit)(0);
  if (status == CUDA_SUCCESS) status = DRIVER(cuDevicePrimaryCtxRetain)(&context, 0);
  return status == CUDA_SUCCESS ? DRIVER(cuCtxSetCurrent)(context) : status;
}

bool allows_tf32() {
  static const char* const variable = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool allowed = settings().card->peaks.tf32 > 0 && (variable == nullptr || *variable != '0');
  return allowed;
}

double seconds_for_flops(double flops, Precision precision) {
  const fastmon::DensePeaks& peaks = settings().card->peaks;
  const std::array tflops{peaks.fp64, peaks.fp32, peaks.tf32, peaks.fp16,
                          peaks.bf16, peaks.fp8,  peaks.int8, peaks.fp4};
  const double native = tflops[static_cast<size_t>(precision)];
  return kKernelStartSeconds + flops / ((native > 0 ? native : peaks.fp32) * 1e12 * kShareOfPeak);
}

double seconds_for_bytes(double bytes) { return kKernelStartSeconds + bytes / kMemoryBytesPerSecond; }

std::string architecture_name() {
  return "sm" + std::to_string(settings().card->compute_major * 10 + settings().card->compute_minor);
}

CUresult launch(const LibraryLaunch& kernel) {
  if (const CUresult status = ensure_context(); status != CUDA_SUCCESS) return status;
  CUfunction function = find_driver()->library_kernel(kernel.name);
  LibraryKernelArgument argument{kernel.seconds, kernel.rendezvous ? &kernel.rendezvous : nullptr};
  const unsigned blocks = std::max(kernel.blocks, 1U);
  // NCCL passes its arguments as one buffer, and has no kernelParams.
  size_t size = sizeof argument;
  void* buffer[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &argument, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                    CU_LAUNCH_PARAM_END};
  void* pointers[] = {&argument};
  void** extra = kernel.rendezvous ? buffer : nullptr;
  void** parameters = kernel.rendezvous ? nullptr : pointers;
  if (kernel.rendezvous || settings().card->compute_major >= 9) {
    const CUlaunchConfig config{blocks, 1, 1, kernel.threads, 1, 1, 0, kernel.stream, nullptr, 0};
    return DRIVER(cuLaunchKernelEx)(&config, function, parameters, extra);
  }
  return DRIVER(cuLaunchKernel)(function, blocks, 1, 1, kernel.threads, 1, 1, 0, kernel.stream, parameters,
                                extra);
}

}  // namespace nullgpu
