// The faults that NULLGPU_KERNEL_FAULT and NULLGPU_NETWORK_FAULT ask for. Devices are as the process numbers
// them.
#pragma once

#include <cstddef>
#include <string>

namespace nullgpu {

struct PlannedFaults {
  int kernel_device = -1;
  std::string kernel_name;  // A part of it.
  int kernel_error = 700;   // CUDA_ERROR_ILLEGAL_ADDRESS

  int network_device = -1;
  size_t network_count = 0;  // Of the operation's elements.
};

const PlannedFaults& planned_faults();

}  // namespace nullgpu
