#include "shim/capture/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <array>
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

// A launch may be given a CUfunction or a CUkernel, and each has queries that refuse the other.
struct KernelQueries {
  void find(const std::string& prefix) {
    name = reinterpret_cast<decltype(name)>(driver_symbol((prefix + "GetName").c_str()));
    parameter = reinterpret_cast<decltype(parameter)>(driver_symbol((prefix + "GetParamInfo").c_str()));
    count = reinterpret_cast<decltype(count)>(driver_symbol((prefix + "GetParamCount").c_str()));
  }

  CUresult (*name)(const char** name, const void* kernel) = nullptr;
  CUresult (*parameter)(const void* kernel, size_t index, size_t* offset, size_t* size) = nullptr;
  CUresult (*count)(const void* kernel, size_t* parameters) = nullptr;  // From CUDA 13.2 on.
};

constinit std::array<KernelQueries, 2> kernel_queries;

// The driver may log a call that fails, so the kind of handle that came last is tried first.
bool ask_about_kernel(const auto& ask) {
  static constinit std::atomic<size_t> latest{0};
  const size_t first = latest;
  if (ask(kernel_queries[first])) return true;
  if (!ask(kernel_queries[1 - first])) return false;
  latest = 1 - first;
  return true;
}

// Without a count, the list ends at the first query that fails.
bool list_parameters(const KernelQueries& queries, const void* kernel, std::vector<Parameter>& parameters) {
  constexpr size_t kMostBytes = 32764;  // The driver's own limit.
  size_t count = kMostBytes, offset = 0, size = 0, end = 0;
  const bool counted = succeeds(queries.count, kernel, &count);
  while (parameters.size() < count &&
         succeeds(queries.parameter, kernel, parameters.size(), &offset, &size)) {
    if (offset < end || offset > kMostBytes || size > kMostBytes - offset) {
      parameters.clear();
      break;
    }
    parameters.push_back({static_cast<uint32_t>(offset), static_cast<uint32_t>(size)});
    end = offset + size;
  }
  return counted || !parameters.empty();
}

auto driver_version_query() { return FASTMON_DRIVER(cuDriverGetVersion); }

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

void find_driver_queries() {
  kernel_queries[0].find("cuFunc");
  kernel_queries[1].find("cuKernel");
  driver_version_query();
}

int driver_version() {
  int version = 0;
  return succeeds(driver_version_query(), &version) ? version : 0;
}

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
  const char* name = nullptr;
  const bool found =
      ask_about_kernel([&](const KernelQueries& queries) { return succeeds(queries.name, &name, kernel); });
  return found && name != nullptr ? name : "";
}

std::vector<Parameter> kernel_parameters(const void* kernel) {
  std::vector<Parameter> parameters;
  ask_about_kernel(
      [&](const KernelQueries& queries) { return list_parameters(queries, kernel, parameters); });
  return parameters;
}

std::string driver_error_name(int code) {
  const char* name = nullptr;
  const bool known = succeeds(FASTMON_DRIVER(cuGetErrorName), static_cast<CUresult>(code), &name);
  return known && name != nullptr ? name : "";
}

bool driver_describes_parameters() { return kernel_queries[0].parameter != nullptr; }

bool times_are_modelled() { return driver_symbol("nullgpu_times_are_modelled") != nullptr; }

}  // namespace fastmon::shim
