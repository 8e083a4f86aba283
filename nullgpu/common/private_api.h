// What the driver offers the other stand-ins beyond cuda.h. Like NVIDIA's libraries, they get it from
// cuGetExportTable, so that it adds no symbol and works from a static archive.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

// The handles that CUDA leaves opaque begin with what CUPTI reports about them.
struct CUctx_st {
  uint32_t id;
  int device;
};
struct CUstream_st {
  uint32_t id;
};
struct CUfunc_st {
  const char* name;  // Lives as long as the process.
};
struct CUgraph_st {
  uint32_t id;
};
struct CUgraphExec_st {
  uint32_t id;
};
struct CUgraphNode_st {
  uint64_t id;
};

namespace nullgpu {

// When a piece of work runs. Both times may lie in the future. Zero: not known yet.
struct Span {
  std::atomic<int64_t> start_ns{0};
  std::atomic<int64_t> end_ns{0};
};

// Work whose end the driver cannot work out alone, such as a collective.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  // Runs under the driver's lock, once per execution. The stream stalls until another thread calls finish().
  virtual void begin(CUstream stream, int64_t start_ns) = 0;
};

// The one argument of a library's kernel.
struct LibraryKernelArgument {
  double seconds;
  const std::shared_ptr<Rendezvous>* rendezvous;
};

// What an activity record says about a piece of work, apart from its times.
struct Activity {
  enum class Kind : uint8_t { kNone, kKernel, kCopy, kFill };
  enum class Memory : uint8_t { kPageable, kPinned, kDevice, kManaged };

  Kind kind = Kind::kNone;
  Memory source = Memory::kDevice;
  Memory destination = Memory::kDevice;
  uint32_t shared_bytes = 0;
  const char* name = nullptr;
  std::array<uint32_t, 3> grid{};
  std::array<uint32_t, 3> block{};
  uint64_t bytes = 0;
  uint32_t fill_value = 0;
  uint32_t graph_id = 0;
  uint64_t graph_node_id = 0;
  bool cooperative = false;
};

// Where work landed on a stream's timeline. While it waits behind a rendezvous, only `pending` is set.
struct Placement {
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  std::shared_ptr<Span> pending;
};

enum class Api : uint8_t { kDriver, kRuntime };

struct ApiCall {
  Api api;
  uint32_t id;
  const char* name;
  const char* symbol;
  const void* parameters;
  int status = 0;
  // The rest is CUPTI's, from entry to exit.
  bool outermost = false;
  bool announced = false;
  int64_t start_ns = 0;
  uint64_t correlation_data = 0;
};

struct GraphEvent {
  CUgraph graph = nullptr;
  CUgraph original_graph = nullptr;
  CUgraphNode node = nullptr;
  CUgraphNode original_node = nullptr;
  CUgraphNodeType node_type = CU_GRAPH_NODE_TYPE_KERNEL;
  CUgraphExec executable = nullptr;
};

// CUPTI's side. The driver holds no lock when it calls these.
class Tool {
 public:
  virtual void enter(ApiCall& call) = 0;
  virtual void exit(ApiCall& call) = 0;
  virtual void resource(uint32_t id, CUcontext context, CUstream stream, const GraphEvent* graph) = 0;
  virtual void record(const Activity& activity, CUcontext context, CUstream stream, Placement placement) = 0;
};

class Driver {
 public:
  static constexpr CUuuid kExportTableId{{'n', 'u', 'l', 'l', 'g', 'p', 'u', '/', '1'}};
  static constexpr size_t kMaxCallbackIds = 1024;

  virtual CUcontext current_context() = 0;
  // The stream behind a handle, or null if it is not valid or not in that context (which may be null).
  virtual CUstream resolve_stream(CUcontext context, CUstream stream) = 0;

  // A kernel of this name that takes a LibraryKernelArgument.
  virtual CUfunction library_kernel(const char* name) = 0;
  virtual void finish(CUstream stream, int64_t end_ns) = 0;
  virtual bool has_faulted() = 0;

  // Memory that belongs to a module, which no allocation call shows. Zero if the card is full.
  virtual CUdeviceptr allocate_global(size_t bytes) = 0;

  // Access to device memory outside any stream. read() returns false if it found only zeros.
  virtual bool read(void* destination, const void* source, size_t bytes) = 0;
  virtual void write(void* destination, const void* source, size_t bytes) = 0;
  virtual void clear(void* destination, size_t bytes) = 0;

  // CUPTI sets these.
  std::atomic<Tool*> tool{nullptr};
  std::array<std::array<std::atomic<bool>, kMaxCallbackIds>, 2> traced{};
};

}  // namespace nullgpu
