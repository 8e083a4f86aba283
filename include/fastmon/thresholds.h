// Every threshold that decides a figure, a finding or a verdict, with its reason.
// Include it from .cpp files only, so that changing a value rebuilds little.
#pragma once

namespace fastmon::threshold {

// ---- FLOPs and MFU

// Kernels of class "unknown" may multiply. From this share of the compute time on, FLOPs and MFU are lower
// bounds. Below it, even kernels that ran at peak would add less than one point of MFU.
inline constexpr double kUnknownKernelShare = 0.01;

// ---- Weights

// Small sizes recur by chance. From this one on, an unused tensor as large as a weight may be another weight.
inline constexpr long kLargeWeightBytes = 128 << 10;

// An embedding this many times narrower than the layer that takes it in holds no tokens. Factorised
// embeddings have a layer of their own width.
inline constexpr int kNarrowTable = 8;

// A window lasts until the count has held for so many further steps, since an optimizer may run in every
// second step only; or for at most so many steps, since loss scaling may skip the first several updates.
inline constexpr int kUnchangedSteps = 2, kMostWindowSteps = 24;

// Inference runs some milliseconds behind the job, which is hundreds of steps where they are tiny. A window
// is at least this many launches long, so that such a job does not change its model before a new one can
// open.
inline constexpr long kLeastWindowLaunches = 8192;

// After so many windows that found nothing new, windows may cover only one launch in so many.
inline constexpr int kFreeWindows = 8, kLaunchesPerWindowLaunch = 100;

// These bound the memory that the evidence and the segments take.
inline constexpr int kMostWindows = 256, kMostSegments = 64;

}  // namespace fastmon::threshold
