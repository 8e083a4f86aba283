// Streams, events and graphs.
#include "nullgpu/runtime/runtime.h"

namespace nullgpu::api {

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return FORWARD(cuStreamCreate, stream, 0); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return FORWARD(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return FORWARD(cuStreamCreateWithPriority, stream, flags, priority);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return FORWARD(cuStreamDestroy, stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return FORWARD(cuStreamQuery, stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return FORWARD(cuStreamSynchronize, stream); }
cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return FORWARD(cuStreamGetFlags, stream, flags);
}
cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  return FORWARD(cuStreamGetId, stream, id);
}
cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  return FORWARD(cuStreamGetDevice, stream, device);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return FORWARD(cuStreamGetPriority, stream, priority);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return FORWARD(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return FORWARD(cuLaunchHostFunc, stream, function, data);
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data,
                                  unsigned flags) {
  return FORWARD(cuStreamAddCallback, stream, reinterpret_cast<CUstreamCallback>(callback), data, flags);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return FORWARD(cuEventCreate, event, 0); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return FORWARD(cuEventCreate, event, flags);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return static_cast<cudaError_t>(DRIVER(cuEventDestroy)(event));
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return FORWARD(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return FORWARD(cuEventRecordWithFlags, event, stream, flags);
}

// An event knows its own context, so a thread that only watches one does not get device 0's.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return static_cast<cudaError_t>(DRIVER(cuEventQuery)(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return static_cast<cudaError_t>(DRIVER(cuEventSynchronize)(event));
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return static_cast<cudaError_t>(DRIVER(cuEventElapsedTime)(milliseconds, start, end));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return FORWARD(cuStreamBeginCapture, stream, static_cast<CUstreamCaptureMode>(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return FORWARD(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return FORWARD(cuStreamIsCapturing, stream, reinterpret_cast<CUstreamCaptureStatus*>(status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  return FORWARD(cuStreamGetCaptureInfo, stream, reinterpret_cast<CUstreamCaptureStatus*>(status),
                 reinterpret_cast<cuuint64_t*>(id), graph, dependencies,
                 reinterpret_cast<const CUgraphEdgeData**>(edges), count);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return static_cast<cudaError_t>(
      DRIVER(cuThreadExchangeStreamCaptureMode)(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return FORWARD(cuGraphGetNodes, graph, nodes, count);
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  return FORWARD(cuGraphNodeGetType, node, reinterpret_cast<CUgraphNodeType*>(type));
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t* dependencies,
                                         cudaGraphEdgeData* edges, size_t* count) {
  return FORWARD(cuGraphNodeGetDependencies, node, dependencies, reinterpret_cast<CUgraphEdgeData*>(edges),
                 count);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* result, void* object, cudaHostFn_t destroy,
                                 unsigned references, unsigned flags) {
  return FORWARD(cuUserObjectCreate, result, object, destroy, references, flags);
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return FORWARD(cuUserObjectRelease, object, count);
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  return FORWARD(cuGraphRetainUserObject, graph, object, count, flags);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return FORWARD(cuGraphInstantiateWithFlags, executable, graph, flags);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return api::cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t executable, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo* result) {
  return FORWARD(cuGraphExecUpdate, executable, graph,
                 reinterpret_cast<CUgraphExecUpdateResultInfo*>(result));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return FORWARD(cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return FORWARD(cuGraphDestroy, graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return FORWARD(cuGraphExecDestroy, executable);
}

}  // namespace nullgpu::api
