#include "shim/capture/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdio>

#include "shim/job_profiler/callbacks.h"
#include "shim/session.h"

// The driver's `name`, or null if it is not loaded or lacks it.
#define FASTMON_DRIVER(name)                                   \
  reinterpret_cast<decltype(&name)>([] {                       \
    static std::atomic<void*> known{nullptr};                  \
    if (known.load() == nullptr) known = driver_symbol(#name); \
    return known.load();                                       \
  }())

namespace fastmon::shim {
namespace {

void* driver_symbol(const char* name) {
  const KeepErrno keep_errno;
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = driver != nullptr ? dlsym(driver, name) : nullptr;
  dlerror();
  return symbol;
}

template <typename... Parameters, typename... Arguments>
bool succeeds(CUresult (*function)(Parameters...), Arguments... arguments) {
  const OwnDriverCall own;
  return function != nullptr && function(arguments...) == CUDA_SUCCESS;
}

template <typename Handle>
std::vector<Parameter> list_parameters(CUresult (*describe)(Handle, size_t, size_t*, size_t*),
                                       const void* kernel) {
  constexpr size_t kMostBytes = 32764;  // The driver's own limit.
  std::vector<Parameter> parameters;
  size_t offset = 0, size = 0, end = 0;
  while (
      succeeds(describe, static_cast<Handle>(const_cast<void*>(kernel)), parameters.size(), &offset, &size)) {
    if (offset < end || offset > kMostBytes || size > kMostBytes - offset || parameters.size() > kMostBytes) {
      return {};
    }
    parameters.push_back({static_cast<uint32_t>(offset), static_cast<uint32_t>(size)});
    end = offset + size;
  }
  return parameters;
}

std::string format_uuid(const CUuuid& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    char digits[3];
    std::snprintf(digits, sizeof digits, "%02x", static_cast<unsigned char>(uuid.bytes[i]));
    text += digits;
  }
  return text;
}

}  // namespace

int current_device() {
  CUdevice device = 0;
  return succeeds(FASTMON_DRIVER(cuCtxGetDevice), &device) ? device : 0;
}

Device describe_device(int index) {
  Device device;
  char name[256] = {};
  if (succeeds(FASTMON_DRIVER(cuDeviceGetName), name, int{sizeof name - 1}, index)) device.name = name;
  CUuuid uuid{};
  if (succeeds(FASTMON_DRIVER(cuDeviceGetUuid_v2), &uuid, index)) device.uuid = format_uuid(uuid);
  size_t bytes = 0;
  if (succeeds(FASTMON_DRIVER(cuDeviceTotalMem_v2), &bytes, index))
    device.memory_bytes = static_cast<int64_t>(bytes);
  const auto attribute = FASTMON_DRIVER(cuDeviceGetAttribute);
  succeeds(attribute, &device.compute_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, index);
  succeeds(attribute, &device.compute_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, index);
  succeeds(attribute, &device.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, index);
  return device;
}

std::string kernel_name_from_driver(const void* kernel) {
  void* handle = const_cast<void*>(kernel);
  const char* name = nullptr;
  const bool found = succeeds(FASTMON_DRIVER(cuFuncGetName), &name, static_cast<CUfunction>(handle)) ||
                     succeeds(FASTMON_DRIVER(cuKernelGetName), &name, static_cast<CUkernel>(handle));
  return found && name != nullptr ? name : "";
}

std::vector<Parameter> kernel_parameters(const void* kernel) {
  std::vector<Parameter> parameters = list_parameters(FASTMON_DRIVER(cuFuncGetParamInfo), kernel);
  return parameters.empty() ? list_parameters(FASTMON_DRIVER(cuKernelGetParamInfo), kernel) : parameters;
}

std::string driver_error_name(int code) {
  const char* name = nullptr;
  const bool known = succeeds(FASTMON_DRIVER(cuGetErrorName), static_cast<CUresult>(code), &name);
  return known && name != nullptr ? name : "";
}

bool driver_describes_parameters() { return FASTMON_DRIVER(cuFuncGetParamInfo) != nullptr; }

bool times_are_modelled() { return driver_symbol("nullgpu_times_are_modelled") != nullptr; }

}  // namespace fastmon::shim
