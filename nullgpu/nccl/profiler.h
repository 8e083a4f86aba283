// The profiler plugin that NCCL loads by itself, in versions 2 to 5 of its interface.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "nullgpu/nccl/proxy.h"

namespace nullgpu {

struct Plugin;

// One communicator's context in the plugin. The plugin is unloaded with the last of them.
class Profiler {
 public:
  // Null if there is no plugin, or it declines.
  static std::shared_ptr<Profiler> open(const char* name, const Fabric& fabric);

  Profiler(std::shared_ptr<Plugin> plugin, void* context, const char* name, const Fabric& fabric);
  Profiler(const Profiler&) = delete;
  ~Profiler();

  // Each returns the plugin's handle, or null if the plugin does not want the event.
  void* start_group_call(int depth, bool captured);
  void* report_call(const Operation& operation, void* group_call, CUstream stream, bool captured);
  void* start_launch(void* group_call, CUstream stream);
  void stop(void* event);

  // Reports a kernel's operations after its launch. Returns their handles if the plugin also wants their
  // times.
  std::vector<void*> report_operations(const std::vector<Operation>& operations, bool captured);
  void report_times(const std::vector<void*>& operation_events, int64_t start_ns, int64_t end_ns);

 private:
  struct Descriptor;

  bool wants(int events) const;
  void* start(const Descriptor& descriptor);
  Descriptor describe(uint64_t type, void* parent) const;
  void* start_operation(const Operation& operation, void* group, bool captured);

  std::shared_ptr<Plugin> plugin_;
  void* context_;
  std::string name_;
  uint64_t hash_;
  int rank_;
  std::array<uint64_t, 5> sequence_numbers_{};  // Per collective function.
};

}  // namespace nullgpu
