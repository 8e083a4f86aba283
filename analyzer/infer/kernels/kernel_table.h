// What a kernel's name says about it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "fastmon/events.h"

namespace fastmon {

enum class KernelClass : uint8_t {
  kOther,
  kMatrix,
  kAttention,
  kConvolution,
  kCommunication,
  kOptimizer,
  kCopy
};

std::string_view name_of(KernelClass kind);

struct KernelInfo {
  std::string name;        // Demangled.
  std::string short_name;  // For people.
  KernelClass kind = KernelClass::kOther;
  bool multiplies = false;  // It does FLOPs that count, unlike its class's helpers for layout and reduction.
  bool tensor_cores = false;  // Its name says that it runs on them: for fp32 data, that means tf32.
  DataType input_type = DataType::kUnknown;              // Of one that multiplies, where its name says.
  CollectiveKind collective = CollectiveKind::kUnknown;  // NCCL runs all-to-all as its kSend kernel too.
};

KernelInfo describe_kernel(std::string_view name);

// The kernels of one process.
class KernelTable {
 public:
  void add(const KernelName& kernel);

  // An id that was never named gets a nameless kernel of class kOther.
  const KernelInfo& operator[](KernelId id) const;

 private:
  std::vector<KernelInfo> kernels_;
};

}  // namespace fastmon
