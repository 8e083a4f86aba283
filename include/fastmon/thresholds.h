// Every threshold that decides a figure, a finding or a verdict, with its reason.
// Include it from .cpp files only, so that changing a value rebuilds little.
#pragma once

namespace fastmon::threshold {

// ---- FLOPs and MFU

// Kernels of class "unknown" may multiply. From this share of the kernels' time on, FLOPs and MFU are lower
// bounds. Below it, even kernels that ran at peak would add less than one point of MFU.
inline constexpr double kUnknownKernelShare = 0.01;

}  // namespace fastmon::threshold
