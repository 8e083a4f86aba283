// The machine that the null GPU poses as, and the NULLGPU_ variables that change it.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "fastmon/gpu_table.h"

namespace nullgpu {

inline constexpr int kDeviceCount = 8;

// Larger copies into device memory, and larger collectives, take their time but leave zeros.
inline constexpr size_t kMaxPayloadBytes = 1 << 20;

// NULLGPU_QUIRKS: what real libraries do only in some releases or circumstances.
struct Quirks {
  uint64_t subscribe_error = 0;
  uint64_t first_correlation_id = 1;
  uint64_t kernel_record_bytes = 216;
  uint64_t unknown_record_every = 0;
  uint64_t drop_record_every = 0;
  uint64_t null_symbol_every = 0;
  uint64_t garbage_symbol_every = 0;
  uint64_t device_clock_sticks = 0;
  uint64_t cudnn_version = 0;
  uint64_t nccl_plugin_version = 5;
  uint64_t cupti_version = 0;
  uint64_t driver_version = 0;
  uint64_t cupti_fatal_after = 0;
  uint64_t zero_times_after = 0;
  uint64_t flush_crashes_after = 0;
  uint64_t slows_every = 0;
  uint64_t host_pinned_error = 0;
  uint64_t ids_need_api_records = 0;
  uint64_t calls_in_callbacks = 0;
  uint64_t under_mps = 0;
};

// NULLGPU_OVERCOMMIT: what becomes of a request for more memory than the card has left.
enum class Overcommit : uint8_t { kNever, kOnRetry, kAlways };

struct Settings {
  Settings();

  const fastmon::GpuSpec* card = nullptr;
  bool instant = false;
  int slow_device = -1;
  double slow_factor = 1;
  Overcommit overcommit = Overcommit::kNever;
  uint64_t context_bytes = 0, communicator_bytes = 0;  // What each takes of a card.
  std::string alone_folder;                            // Not empty: NCCL simulates a rank's peers.
  Quirks quirks;
  bool valid = true;  // If not, the user has been told why, and the driver does not start.
};

const Settings& settings();

uint64_t card_memory_bytes();

// These take a device's index in the machine, whatever CUDA_VISIBLE_DEVICES says.
std::array<uint8_t, 16> device_uuid(int index);
std::string device_uuid_text(int index);
int device_pci_bus(int index);

}  // namespace nullgpu
