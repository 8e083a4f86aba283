// Stream capture and graphs. A replay runs its nodes one after another, in the order of their capture.
#include <cupti_callbacks.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "nullgpu/driver/driver.h"

struct CUuserObject_st {
  void* object;
  CUhostFn destroy;
  std::atomic<unsigned> references;
};

namespace nullgpu {
namespace {

struct Node : CUgraphNode_st {
  Work work;
  std::vector<CUgraphNode> dependencies;
};

struct Graph : CUgraph_st {
  std::deque<Node> nodes;
  std::vector<std::shared_ptr<CUuserObject_st>> user_objects;  // Each releases the graph's references.
};

// Instantiation clones the graph, and its nodes get new ids.
struct Executable : CUgraphExec_st {
  Graph clone;
};

}  // namespace

struct Capture {
  Graph* graph;
  std::vector<Stream*> streams;  // The first began it; the others joined through events.
  bool invalidated = false;
  bool owns_graph = true;
};

namespace {

struct Graphs {
  std::mutex mutex;
  std::map<uint64_t, Capture> captures;  // By their graph's id.
  std::atomic<uint32_t> next_id = 1;
};

Graphs& graphs() { return immortal<Graphs>(); }

CUgraphNodeType type_of(const Node& node) {
  switch (node.work.activity.kind) {
    case Activity::Kind::kKernel:
      return CU_GRAPH_NODE_TYPE_KERNEL;
    case Activity::Kind::kCopy:
      return CU_GRAPH_NODE_TYPE_MEMCPY;
    case Activity::Kind::kFill:
      return CU_GRAPH_NODE_TYPE_MEMSET;
    default:
      return CU_GRAPH_NODE_TYPE_HOST;
  }
}

void announce_graph(CUpti_CallbackIdResource id, const GraphEvent& event) {
  announce(id, current_context_or_null(), nullptr, &event);
}

Node& add_node(Graph& graph, Work work, std::vector<CUgraphNode> dependencies) {
  const uint64_t id = uint64_t{graph.id} << 32 | graph.nodes.size();
  return graph.nodes.emplace_back(Node{{id}, std::move(work), std::move(dependencies)});
}

void announce_destruction(Graph& graph) {
  announce_graph(CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING, {.graph = &graph});
  for (Node& node : graph.nodes) {
    announce_graph(CUPTI_CBID_RESOURCE_GRAPHNODE_DESTROY_STARTING,
                   {.graph = &graph, .node = &node, .node_type = type_of(node)});
  }
}

bool all_streams_rejoined(const Capture& capture) {
  std::vector<bool> reached(capture.graph->nodes.size());
  const auto reach = [&](const std::vector<CUgraphNode>& nodes) {
    for (CUgraphNode node : nodes) reached[static_cast<uint32_t>(node->id)] = true;
  };
  reach(capture.streams.front()->capture_tail);
  for (size_t index = reached.size(); index-- > 0;) {
    if (reached[index]) reach(capture.graph->nodes[index].dependencies);
  }
  return std::ranges::count(reached, false) == 0;
}

// As in CUDA, the destructor runs on another thread.
void release(CUuserObject object, unsigned count) {
  if (object->references.fetch_sub(count) != count) return;
  std::thread(object->destroy, object->object).detach();
  delete object;
}

CUresult list_nodes(const std::vector<CUgraphNode>& nodes, CUgraphNode* out, size_t* count) {
  require_valid(count != nullptr);
  *count = out != nullptr ? std::min(*count, nodes.size()) : nodes.size();
  if (out != nullptr) std::copy_n(nodes.begin(), *count, out);
  return CUDA_SUCCESS;
}

Stream& stream_to_capture(CUstream handle) {
  Stream& stream = resolve(handle);
  require(&stream != stream.context->legacy_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(stream.capture == nullptr, CUDA_ERROR_ILLEGAL_STATE);
  return stream;
}

CUresult begin_capture(Stream& stream, Graph& graph, bool owns_graph) {
  const std::lock_guard lock(graphs().mutex);
  stream.capture =
      &graphs().captures.emplace(graph.id, Capture{&graph, {&stream}, false, owns_graph}).first->second;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult begin_recapture(CUstream stream, CUgraph handle) {
  Stream& capturing = stream_to_capture(stream);
  auto& graph = from_handle<Graph>(handle);
  graph.nodes.clear();
  return begin_capture(capturing, graph, false);
}

bool any_capture() {
  const std::lock_guard lock(graphs().mutex);
  return !graphs().captures.empty();
}

void capture_work(Stream& stream, Work&& work) {
  std::unique_lock lock(graphs().mutex);
  const Capture* capture = stream.capture;
  require(capture != nullptr && !capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  Graph& graph = *capture->graph;
  Node& node = add_node(graph, std::move(work), std::move(stream.capture_tail));
  stream.capture_tail = {&node};
  lock.unlock();
  announce_graph(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED,
                 {.graph = &graph, .node = &node, .node_type = type_of(node)});
}

CapturePoint capture_point(Stream& stream) {
  const std::lock_guard lock(graphs().mutex);
  const Capture* capture = stream.capture;
  return capture != nullptr ? CapturePoint{capture->graph->id, stream.capture_tail} : CapturePoint{};
}

void join_capture(Stream& stream, const CapturePoint& point) {
  const std::lock_guard lock(graphs().mutex);
  const auto found = graphs().captures.find(point.capture_id);
  if (found == graphs().captures.end()) return;
  Capture& capture = found->second;
  require(&stream != stream.context->legacy_stream, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  require(stream.capture == nullptr || stream.capture == &capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  if (stream.capture.exchange(&capture) == nullptr) capture.streams.push_back(&stream);
  for (CUgraphNode node : point.nodes) {
    if (std::ranges::count(stream.capture_tail, node) == 0) stream.capture_tail.push_back(node);
  }
}

void forbid_capture(Stream& stream) {
  if (stream.capture == nullptr) return;
  const std::lock_guard lock(graphs().mutex);
  if (Capture* capture = stream.capture) capture->invalidated = true;
  throw Failure{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED};
}

namespace api {

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode) {
  Stream& stream = stream_to_capture(handle);
  auto* graph = new Graph{{graphs().next_id++}};
  announce_graph(CUPTI_CBID_RESOURCE_GRAPH_CREATED, {.graph = graph});
  return begin_capture(stream, *graph, true);
}

CUresult cuGraphDestroy(CUgraph handle) {
  auto& graph = from_handle<Graph>(handle);
  announce_destruction(graph);
  delete &graph;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* result) {
  Stream& stream = resolve(handle);
  std::unique_lock lock(graphs().mutex);
  const Capture* capture = stream.capture;
  require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
  require(capture->streams.front() == &stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  CUresult status = all_streams_rejoined(*capture) ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  if (capture->invalidated) status = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  for (Stream* member : capture->streams) {
    member->capture = nullptr;
    member->capture_tail.clear();
  }
  Graph* graph = capture->graph;
  const bool owned = capture->owns_graph;
  graphs().captures.erase(graph->id);
  lock.unlock();
  if (owned && (status != CUDA_SUCCESS || result == nullptr))
    api::cuGraphDestroy(std::exchange(graph, nullptr));
  if (result != nullptr) *result = graph;
  return status;
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** dependencies,
                                   const CUgraphEdgeData** edges, size_t* count) {
  Stream& stream = resolve(handle);
  if (stream.capture == nullptr) return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
  const std::lock_guard lock(graphs().mutex);
  const Capture* capture = stream.capture;
  if (capture == nullptr) return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
  if (id != nullptr) *id = capture->graph->id;
  if (graph != nullptr) *graph = capture->graph;
  if (dependencies != nullptr) *dependencies = stream.capture_tail.data();
  if (edges != nullptr) *edges = nullptr;
  if (count != nullptr) *count = stream.capture_tail.size();
  return answer(
      status, capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return api::cuStreamGetCaptureInfo_v3(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  static thread_local CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
  require_valid(mode != nullptr);
  std::swap(*mode, current);
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* out, size_t* count) {
  std::vector<CUgraphNode> nodes;
  for (Node& node : from_handle<Graph>(graph).nodes) nodes.push_back(&node);
  return list_nodes(nodes, out, count);
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return answer(type, type_of(from_handle<Node>(node)));
}

CUresult cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode* out, CUgraphEdgeData* edges,
                                       size_t* count) {
  const CUresult status = list_nodes(from_handle<Node>(node).dependencies, out, count);
  if (edges != nullptr) std::fill_n(edges, *count, CUgraphEdgeData{});
  return status;
}

CUresult cuUserObjectCreate(CUuserObject* result, void* object, CUhostFn destroy, unsigned references,
                            unsigned flags) {
  require_valid(result != nullptr && destroy != nullptr && references > 0 &&
                flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  return answer(result, new CUuserObject_st{object, destroy, references});
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  release(&from_handle<CUuserObject_st>(object), count);
  return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph handle, CUuserObject object, unsigned count, unsigned flags) {
  auto& graph = from_handle<Graph>(handle);
  require_valid(object != nullptr && count > 0);
  if (flags != CU_GRAPH_USER_OBJECT_MOVE) object->references += count;
  const std::lock_guard lock(graphs().mutex);
  graph.user_objects.emplace_back(object, [count](CUuserObject retained) { release(retained, count); });
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* result, CUgraph handle, unsigned long long) {
  auto& graph = from_handle<Graph>(handle);
  require_valid(result != nullptr);
  const uint32_t id = graphs().next_id++;
  auto* executable = new Executable{{id}, {{id}}};
  Graph& clone = executable->clone;
  clone.user_objects = graph.user_objects;
  announce_graph(CUPTI_CBID_RESOURCE_GRAPH_CREATED, {.graph = &clone});
  for (Node& original : graph.nodes) {
    Node& node = add_node(clone, original.work, {});
    node.work.activity.graph_id = id;
    node.work.activity.graph_node_id = node.id;
    announce_graph(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED,
                   {.graph = &clone, .node = &node, .node_type = type_of(node)});
    announce_graph(CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED, {&clone, &graph, &node, &original, type_of(node)});
  }
  announce_graph(CUPTI_CBID_RESOURCE_GRAPH_CLONED, {.graph = &clone, .original_graph = &graph});
  announce_graph(CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED, {.graph = &graph, .executable = executable});
  return answer(result, executable);
}

CUresult cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph handle, CUgraphExecUpdateResultInfo* result) {
  std::deque<Node>& nodes = from_handle<Executable>(executable).clone.nodes;
  const auto& graph = from_handle<Graph>(handle);
  require_valid(result != nullptr);
  const bool alike = std::ranges::equal(nodes, graph.nodes, {}, type_of, type_of);
  *result = {alike ? CU_GRAPH_EXEC_UPDATE_SUCCESS : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED};
  require(alike, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  for (size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    node.work = graph.nodes[index].work;
    node.work.activity.graph_id = executable->id;
    node.work.activity.graph_node_id = node.id;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  auto& executable = from_handle<Executable>(handle);
  announce_graph(CUPTI_CBID_RESOURCE_GRAPHEXEC_DESTROY_STARTING,
                 {.graph = &executable.clone, .executable = handle});
  announce_destruction(executable.clone);
  delete &executable;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  Stream& stream = resolve(handle);
  forbid_capture(stream);
  for (const Node& node : from_handle<Executable>(executable).clone.nodes) execute(stream, Work(node.work));
  return CUDA_SUCCESS;
}

}  // namespace api
}  // namespace nullgpu
