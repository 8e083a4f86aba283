#include "analyzer/cli/doctor/expectations.h"

namespace fastmon {
namespace {

using enum Health;
using enum Reach;

std::string how(const char* library, Reach reach) {
  return std::string(library) + (reach == kShared ? " is a shared library" : " is loaded at run time");
}

DoctorVerdict flops(Reach cublas) {
  if (cublas == kStatic) {
    return {"FLOPs and MFU", kLimited, "absent, or estimated from its log: cuBLAS is linked statically",
            "Set FASTMON_CUBLAS_LOG=1, or link cuBLAS as a shared library for exact figures."};
  }
  if (cublas == kAbsent) {
    return {"FLOPs and MFU", kLimited, "absent or a lower bound: it shows no use of cuBLAS",
            "Declare them with fastmon report --flops-per-step."};
  }
  return {"FLOPs and MFU", kFine, "exact for what cuBLAS multiplies: " + how("cuBLAS", cublas)};
}

DoctorVerdict convolutions(Reach cudnn) {
  if (cudnn != kStatic) return {"Convolutions", kFine, "counted: " + how("cuDNN", cudnn)};
  return {"Convolutions", kLimited, "not counted, so MFU is a lower bound: cuDNN is linked statically",
          "Link cuDNN as a shared library, or use fastmon report --flops-per-step."};
}

DoctorVerdict collectives(const Linkage& linkage) {
  if (linkage.nccl == kAbsent) return {"Collectives", kFine, "none: it shows no use of NCCL"};
  if (linkage.nccl != kStatic) return {"Collectives", kFine, "exact: " + how("NCCL", linkage.nccl)};
  if (linkage.nccl_takes_plugins)
    return {"Collectives", kFine, "through its profiler plugin: NCCL is linked statically"};
  return {"Collectives", kLimited, "times without sizes: NCCL is linked statically, and takes no plugin",
          "Link NCCL as a shared library, or 2.24 or later."};
}

DoctorVerdict model_size(const Linkage& linkage) {
  if (linkage.pytorch) return {"Model size", kFine, "exact: it links PyTorch"};
  const bool has_shapes = linkage.cublas == kShared || linkage.cublas == kAtRunTime;
  return {"Model size", kLimited,
          has_shapes ? "an estimate, from the addresses that its GEMMs use"
                     : "an estimate where GEMM shapes or all-reduced gradients show, else absent",
          "Declare it with fastmon report --parameters."};
}

DoctorVerdict memory(const Linkage& linkage) {
  return {"Memory", kFine,
          linkage.pytorch ? "allocated, reserved and by category: it links PyTorch"
                          : "only what it takes from the driver, as it has no allocator that fastmon knows"};
}

}  // namespace

std::vector<DoctorVerdict> expected_figures(const Linkage& linkage) {
  if (linkage.interpreted) {
    return {{"Linkage", kFine,
             "a script or Python, which loads its libraries as it runs. PyTorch gives every figure. To check "
             "anything else, name its binary or library"}};
  }
  if (!linkage.preloadable) {
    return {{"Linkage", kFault,
             "the loader preloads nothing into it: it is fully static, set-user-ID, damaged or for another "
             "machine",
             "Use a dynamically linked build without those permissions."}};
  }
  if (linkage.driver == kAbsent && linkage.cublas == kAbsent && linkage.cudnn == kAbsent &&
      linkage.nccl == kAbsent) {
    return {{"Linkage", kLimited, "it shows no use of CUDA, so expect no trace of it",
             "If it starts another program or loads a plug-in, name that file."}};
  }
  std::vector<DoctorVerdict> verdicts;
  std::string missing;
  for (const std::string& name : linkage.missing) missing += (missing.empty() ? "" : ", ") + name;
  if (!missing.empty()) {
    verdicts.push_back(
        {"Linkage", kLimited, "the loader does not find " + missing,
         "Run this with the job's LD_LIBRARY_PATH; what they link in turn is not counted below."});
  }
  verdicts.push_back({"Steps and kernels", kFine, "with their GPU times, from CUPTI"});
  verdicts.push_back(flops(linkage.cublas));
  if (linkage.cudnn != kAbsent) verdicts.push_back(convolutions(linkage.cudnn));
  verdicts.insert(verdicts.end(), {collectives(linkage), model_size(linkage), memory(linkage)});
  return verdicts;
}

}  // namespace fastmon
