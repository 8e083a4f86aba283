// The few questions that the shim asks the CUDA driver. None of them synchronises or creates a context.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fastmon/events.h"

namespace fastmon::shim {

struct Parameter {
  uint32_t offset = 0, size = 0;

  auto operator<=>(const Parameter&) const = default;  // NOLINT(modernize-use-nullptr)
};

// Before CUPTI's first callback. Neither those nor a holder of cupti_control may enter the loader.
void find_driver_queries();

// Such as 13000. 0 if the driver does not say.
int driver_version();

// The calling thread's device; 0 if it has none.
int current_device();

Device describe_device(int index);

// Such as "CUDA_ERROR_ILLEGAL_ADDRESS". Empty if the driver does not know it.
std::string driver_error_name(int code);

// `kernel` is a CUfunction or a CUkernel. Empty where the driver does not say.
//
// These are the only calls that the shim makes inside a callback of CUPTI, which NVIDIA does not support:
// once for each kernel, and not with FASTMON_KERNEL_ARGUMENTS=0. They cannot wait for the writer, since a
// launch's arguments are gone when it returns, and its handle when the module is unloaded. The name is asked
// for only where the callback has none. scripts/check-gpu tries them on a real driver.
std::string kernel_name_from_driver(const void* kernel);
std::vector<Parameter> kernel_parameters(const void* kernel);

// Drivers from CUDA 12.4 on can.
bool driver_describes_parameters();

bool times_are_modelled();

}  // namespace fastmon::shim
