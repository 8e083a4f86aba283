#include "nullgpu/nccl/profiler.h"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "nullgpu/common/settings.h"
#include "nullgpu/common/support.h"

namespace nullgpu {

// NCCL ships no header for this interface. Versions differ in init's parameters and in the descriptors.
struct Plugin {
  struct Table {
    const char* name;
    void* init;
    ncclResult_t (*start_event)(void* context, void** event, void* descriptor);
    ncclResult_t (*stop_event)(void* event);
    ncclResult_t (*record_event_state)(void* event, int state, void* arguments);
    ncclResult_t (*finalize)(void* context);
  };

  std::unique_ptr<void, int (*)(void*)> library;
  const Table* table;
  int version;
};

// An event's fields, each naturally aligned, in the order in which they are added.
struct Profiler::Descriptor {
  template <class... Fields>
  Descriptor& add(Fields... fields) {
    ((size = round_up(size, sizeof fields), std::memcpy(&bytes[size], &fields, sizeof fields),
      size += sizeof fields),
     ...);
    return *this;
  }

  alignas(8) std::array<char, 160> bytes{};
  size_t size = 0;
};

namespace {

enum Event : int {
  kGroup = 1,
  kCollective = 2,
  kTransfer = 4,
  kKernelChannel = 64,
  kGroupCall = 256,
  kCollectiveCall = 512,
  kTransferCall = 1024,
  kKernelLaunch = 2048,
};
// The proxy's, the kernel's and the network's events. A plugin that wants an event also gets its ancestors.
constexpr int kBelowOperations = 8 | 16 | kKernelChannel | 128;
constexpr int kKernelChannelStop = 22;
constexpr uint8_t kChannels = 2;
constexpr uint8_t kWarps = 16;

// One for the process. The plugin may keep its address, and change it at any time.
int activation_mask = 0;

void ignore_log(int, unsigned long, const char*, int, const char*, ...) {}

void* open_library() {
  const char* variable = std::getenv("NCCL_PROFILER_PLUGIN");
  const std::string name = variable != nullptr && *variable != '\0' ? variable : "libnccl-profiler.so";
  if (name == "none" || name.size() >= 255) return nullptr;
  if (name == "STATIC_PLUGIN") return dlopen(nullptr, RTLD_NOW);
  void* library = dlopen(name.c_str(), RTLD_NOW);
  return library != nullptr ? library : dlopen(("libnccl-profiler-" + name + ".so").c_str(), RTLD_NOW);
}

struct LoadedPlugin {
  std::mutex mutex;
  std::weak_ptr<Plugin> plugin;
};

std::shared_ptr<Plugin> load_plugin() {
  auto& loaded = immortal<LoadedPlugin>();
  const std::lock_guard lock(loaded.mutex);
  if (auto plugin = loaded.plugin.lock()) return plugin;
  auto plugin = std::make_shared<Plugin>(Plugin{{open_library(), dlclose}});
  if (!plugin->library) return nullptr;
  for (plugin->version = static_cast<int>(settings().quirks.nccl_plugin_version); plugin->version >= 2;
       --plugin->version) {
    const std::string symbol = "ncclProfiler_v" + std::to_string(plugin->version);
    plugin->table = static_cast<const Plugin::Table*>(dlsym(plugin->library.get(), symbol.c_str()));
    if (plugin->table != nullptr) return (loaded.plugin = plugin).lock();
  }
  return nullptr;
}

template <class... Arguments>
bool initialize(const Plugin& plugin, Arguments... arguments) {
  return reinterpret_cast<ncclResult_t (*)(Arguments...)>(plugin.table->init)(arguments...) == ncclSuccess;
}

const char* type_name(ncclDataType_t type) {
  return std::array{"ncclInt8",    "Unknown",      "ncclInt32",      "ncclUint32",
                    "ncclInt64",   "ncclUint64",   "ncclFloat16",    "ncclFloat32",
                    "ncclFloat64", "ncclBfloat16", "ncclFloat8e4m3", "ncclFloat8e5m2"}[type];
}

}  // namespace

std::shared_ptr<Profiler> Profiler::open(const char* name, const Fabric& fabric) {
  std::shared_ptr<Plugin> plugin = load_plugin();
  if (!plugin) return nullptr;
  void* context = nullptr;
  int* mask = &activation_mask;
  const uint64_t hash = fabric.id.hash;
  const bool accepted =
      plugin->version == 5
          ? initialize(*plugin, &context, hash, mask, name, 1, fabric.size, fabric.rank, ignore_log)
      : plugin->version == 4
          ? initialize(*plugin, &context, mask, name, hash, 1, fabric.size, fabric.rank, ignore_log)
          : initialize(*plugin, &context, mask);
  return accepted ? std::make_shared<Profiler>(std::move(plugin), context, name, fabric) : nullptr;
}

Profiler::Profiler(std::shared_ptr<Plugin> plugin, void* context, const char* name, const Fabric& fabric)
    : plugin_(std::move(plugin)),
      context_(context),
      name_(name != nullptr ? name : ""),
      hash_(fabric.id.hash),
      rank_(fabric.rank) {}

Profiler::~Profiler() { plugin_->table->finalize(context_); }

bool Profiler::wants(int events) const {
  return (__atomic_load_n(&activation_mask, __ATOMIC_RELAXED) & events) != 0;
}

Profiler::Descriptor Profiler::describe(uint64_t type, void* parent) const {
  Descriptor descriptor;
  // Before version 5 the type is one byte, and what follows it is padding.
  descriptor.add(plugin_->version >= 5 ? type : type | ~uint64_t{0xff}, parent, rank_, 0);
  return descriptor;
}

void* Profiler::start(const Descriptor& descriptor) {
  Descriptor copy = descriptor;
  void* event = nullptr;
  plugin_->table->start_event(context_, &event, copy.bytes.data());
  return event;
}

void Profiler::stop(void* event) {
  if (event != nullptr) plugin_->table->stop_event(event);
}

void* Profiler::start_group_call(int depth, bool captured) {
  return plugin_->version >= 5 && wants(~0) ? start(describe(kGroupCall, nullptr).add(captured, depth))
                                            : nullptr;
}

void* Profiler::report_call(const Operation& operation, void* group_call, CUstream stream, bool captured) {
  const bool transfer = operation.is_point_to_point();
  const int type = transfer ? kTransferCall : kCollectiveCall;
  if (plugin_->version < 5 || !wants(type | (transfer ? kTransfer : kCollective) | kBelowOperations))
    return nullptr;
  Descriptor descriptor = describe(type, group_call);
  descriptor.add(function_name(operation.called_as), operation.count, type_name(operation.type));
  if (!transfer) descriptor.add(operation.peer);
  void* event = start(descriptor.add(static_cast<void*>(stream), captured));
  stop(event);
  return event;
}

void* Profiler::start_launch(void* group_call, CUstream stream) {
  if (plugin_->version < 5 || !wants(kKernelLaunch)) return nullptr;
  return start(describe(kKernelLaunch, group_call).add(static_cast<void*>(stream)));
}

void* Profiler::start_operation(const Operation& operation, void* group, bool captured) {
  const int version = plugin_->version;
  const bool transfer = operation.is_point_to_point();
  uint64_t sequence = 0;
  if (!transfer) {
    uint64_t& next = sequence_numbers_[static_cast<size_t>(operation.function)];
    sequence = captured ? next : next++;
  }
  if (!wants((transfer ? kTransfer : kCollective) | kBelowOperations)) return nullptr;

  Descriptor descriptor =
      describe(transfer ? kTransfer : kCollective, version >= 5 ? operation.profiler_event : group);
  if (version < 4) descriptor.add(name_.c_str(), hash_);
  if (transfer) {
    descriptor.add(function_name(operation.function),
                   operation.function == Function::kSend ? operation.send : operation.receive,
                   type_name(operation.type), operation.count, operation.peer);
    if (version >= 4) descriptor.add(kChannels);
  } else {
    // What is only moved, NCCL treats as bytes.
    descriptor.add(sequence, function_name(operation.function), operation.send, operation.receive,
                   operation.reduces() ? operation.count : operation.bytes(), operation.peer,
                   type_name(operation.reduces() ? operation.type : ncclInt8));
    if (version == 2) descriptor.add(operation.bytes());
    descriptor.add(kChannels, kWarps, +"RING", +"SIMPLE");
  }
  if (version >= 5) descriptor.add(group);
  return start(descriptor);
}

std::vector<void*> Profiler::report_operations(const std::vector<Operation>& operations, bool captured) {
  void* group =
      wants(kGroup | kCollective | kTransfer | kBelowOperations) ? start(describe(kGroup, nullptr)) : nullptr;
  std::vector<void*> events;
  events.reserve(operations.size());
  for (const Operation& operation : operations) events.push_back(start_operation(operation, group, captured));
  for (void* event : events) stop(event);
  stop(group);
  if (plugin_->version < 4 || !wants(kKernelChannel)) events.clear();
  return events;
}

void Profiler::report_times(const std::vector<void*>& operation_events, int64_t start_ns, int64_t end_ns) {
  for (void* parent : operation_events) {
    for (uint8_t channel = 0; channel < kChannels && parent != nullptr; ++channel) {
      void* event = start(describe(kKernelChannel, parent).add(channel, start_ns));
      if (event != nullptr) plugin_->table->record_event_state(event, kKernelChannelStop, &end_ns);
      stop(event);
    }
  }
}

}  // namespace nullgpu
