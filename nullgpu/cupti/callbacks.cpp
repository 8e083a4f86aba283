// The one subscriber, its callbacks, correlation ids and the ids of CUDA's objects.
#include <algorithm>
#include <mutex>

#include "nullgpu/common/settings.h"
#include "nullgpu/cupti/failures.h"

struct CUpti_Subscriber_st {
  CUpti_CallbackFunc callback;
  void* user_data;
};

namespace nullgpu {
namespace {

constinit std::atomic<CUpti_Subscriber_st*> subscriber = nullptr;
constinit std::array<std::array<std::atomic<bool>, Driver::kMaxCallbackIds>, CUPTI_CB_DOMAIN_SIZE> enabled{};
constinit std::atomic<uint32_t> calls_numbered = 0;
constinit std::mutex update_mutex;
constinit thread_local bool in_callback = false;

// CUPTI 12.6 brought the domain of its own state, and 13.2 callbacks beyond those of 13.0's headers.
constexpr uint32_t kFirstVersionWithState = 24, kFirstVersionWithLaterCalls = 130200;

// A runtime call shares its id with the driver calls that it makes. Zero: the thread is in no call.
constinit thread_local uint32_t current_correlation_id = 0;

uint32_t new_correlation_id() {
  uint32_t id = 0;
  while (id == 0) {
    id = calls_numbered.fetch_add(1, std::memory_order_relaxed) +
         static_cast<uint32_t>(settings().quirks.first_correlation_id);
  }
  return id;
}

CUpti_CallbackDomain domain_of(Api api) {
  return api == Api::kDriver ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API;
}

// Only launches have a symbol, and even theirs cannot be relied on.
const char* symbol_of(const ApiCall& call) {
  const auto* garbage = reinterpret_cast<const char*>(0x10);
  const auto is_due = [](uint64_t every) { return every != 0 && current_correlation_id % every == 0; };
  if (is_due(settings().quirks.garbage_symbol_every)) return garbage;
  return is_due(settings().quirks.null_symbol_every) ? nullptr : call.symbol;
}

void call_back(ApiCall& call, CUpti_ApiCallbackSite site) {
  const CUpti_Subscriber_st* listener = subscriber.load(std::memory_order_acquire);
  if (listener == nullptr) return;
  CUcontext context = find_driver()->current_context();
  int status = site == CUPTI_API_EXIT ? call.status : CUDA_ERROR_UNKNOWN;
  const CUpti_CallbackData data{site,
                                call.name,
                                call.parameters,
                                &status,
                                symbol_of(call),
                                context,
                                context != nullptr ? context->id : 0,
                                &call.correlation_data,
                                current_correlation_id};
  const bool outer = std::exchange(in_callback, true);
  listener->callback(listener->user_data, domain_of(call.api), call.id, &data);
  in_callback = outer;
}

class Cupti final : public Tool {
 public:
  void enter(ApiCall& call) override {
    call.outermost = current_correlation_id == 0;
    if (call.outermost) current_correlation_id = new_correlation_id();
    if (call.outermost && records_call(call.api, call.id)) {
      record_external_ids(current_correlation_id);
      call.start_ns = now_ns();
    }
    call.announced = enabled[domain_of(call.api)][call.id].load(std::memory_order_relaxed);
    if (call.announced) call_back(call, CUPTI_API_ENTER);
  }

  void exit(ApiCall& call) override {
    if (in_callback) failures::on_call_in_callback(call);
    record_replay();
    if (call.announced) call_back(call, CUPTI_API_EXIT);
    if (call.start_ns != 0) record_call(call, current_correlation_id);
    if (call.outermost) current_correlation_id = 0;
  }

  void resource(uint32_t id, CUcontext context, CUstream stream, const GraphEvent* graph) override {
    const CUpti_Subscriber_st* listener = subscriber;
    if (listener == nullptr || !enabled[CUPTI_CB_DOMAIN_RESOURCE][id]) return;
    CUpti_ResourceData data{context, {stream}, nullptr};
    CUpti_GraphData graph_data{};
    if (graph != nullptr) {
      graph_data = {graph->graph, graph->original_graph, graph->node, graph->original_node, graph->node_type,
                    nullptr,      graph->executable};
      data.resourceDescriptor = &graph_data;
    }
    listener->callback(listener->user_data, CUPTI_CB_DOMAIN_RESOURCE, id, &data);
  }

  void record(const Activity& activity, CUcontext context, CUstream stream, Placement placement) override {
    if (!records_work(activity)) return;
    record_work(activity, context, stream, std::move(placement),
                current_correlation_id != 0 ? current_correlation_id : new_correlation_id());
    failures::stop_if_due();
  }
};

constinit Cupti cupti;

void require_subscriber(CUpti_SubscriberHandle handle) {
  require(handle != nullptr && handle == subscriber, CUPTI_ERROR_INVALID_PARAMETER);
}

auto& callbacks_of(CUpti_CallbackDomain domain) {
  require(domain > CUPTI_CB_DOMAIN_INVALID && domain < CUPTI_CB_DOMAIN_SIZE, CUPTI_ERROR_INVALID_PARAMETER);
  require(domain != CUPTI_CB_DOMAIN_STATE || failures::version() >= kFirstVersionWithState,
          CUPTI_ERROR_INVALID_PARAMETER);
  return enabled[domain];
}

std::atomic<bool>& switch_of(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  const uint32_t driver_calls = failures::version() >= kFirstVersionWithLaterCalls
                                    ? uint32_t{Driver::kMaxCallbackIds}
                                    : uint32_t{CUPTI_DRIVER_TRACE_CBID_SIZE};
  const uint32_t count = domain == CUPTI_CB_DOMAIN_DRIVER_API    ? driver_calls
                         : domain == CUPTI_CB_DOMAIN_RUNTIME_API ? uint32_t{CUPTI_RUNTIME_TRACE_CBID_SIZE}
                                                                 : uint32_t{CUPTI_CBID_RESOURCE_SIZE};
  static_assert(CUPTI_DRIVER_TRACE_CBID_SIZE <= Driver::kMaxCallbackIds);
  require(id > 0 && id < count, CUPTI_ERROR_INVALID_PARAMETER);
  return callbacks_of(domain)[id];
}

template <class Handle, class Id>
CUptiResult id_of(Handle handle, Id* id) {
  return handle != nullptr ? answer(id, handle->id) : CUPTI_ERROR_INVALID_PARAMETER;
}

CUcontext given_or_current(CUcontext context) {
  if (context == nullptr) context = attach().current_context();
  require(context != nullptr, CUPTI_ERROR_INVALID_CONTEXT);
  return context;
}

}  // namespace

Driver& attach() {
  Driver* driver = find_driver();
  require(driver != nullptr, CUPTI_ERROR_UNKNOWN);
  driver->tool = &cupti;
  return *driver;
}

void update_traced_calls() {
  Driver& driver = attach();
  const std::lock_guard lock(update_mutex);
  const bool watches_all = settings().quirks.calls_in_callbacks != 0;
  for (const Api api : {Api::kDriver, Api::kRuntime}) {
    for (uint32_t id = 0; id < Driver::kMaxCallbackIds; ++id) {
      // A replay's kernels share an id, whether or not anyone watches the call.
      const bool replays = api == Api::kDriver && (id == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch ||
                                                   id == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz);
      driver.traced[static_cast<size_t>(api)][id].store(
          replays || watches_all || enabled[domain_of(api)][id] || records_call(api, id),
          std::memory_order_release);
    }
  }
}

// The subscriber is not freed: another thread may be in its callback.
void unsubscribe() {
  for (auto& domain : enabled) std::fill(domain.begin(), domain.end(), false);
  subscriber = nullptr;
  update_traced_calls();
}

void announce_fatal_error(CUptiResult result, const char* message) {
  const CUpti_Subscriber_st* listener = subscriber;
  if (listener == nullptr || !enabled[CUPTI_CB_DOMAIN_STATE][CUPTI_CBID_STATE_FATAL_ERROR]) return;
  const CUpti_StateData data{{{result, message}}};
  listener->callback(listener->user_data, CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &data);
}

namespace api {

CUptiResult cuptiGetVersion(uint32_t* version) { return answer(version, failures::version()); }

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
  require(text != nullptr, CUPTI_ERROR_INVALID_PARAMETER);
  *text = status_name(result);
  return *text != nullptr ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetErrorMessage(CUptiResult result, const char** text) {
  return api::cuptiGetResultString(result, text);
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void* user_data) {
  require(handle != nullptr && callback != nullptr, CUPTI_ERROR_INVALID_PARAMETER);
  require(settings().quirks.subscribe_error == 0, static_cast<int>(settings().quirks.subscribe_error));
  attach();
  auto candidate = std::make_unique<CUpti_Subscriber_st>(CUpti_Subscriber_st{callback, user_data});
  CUpti_Subscriber_st* none = nullptr;
  require(subscriber.compare_exchange_strong(none, candidate.get()),
          CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
  return answer(handle, candidate.release());
}

CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void* user_data,
                              CUpti_SubscriberParams*) {
  return api::cuptiSubscribe(handle, callback, user_data);
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  failures::note_call("cuptiUnsubscribe");
  require_subscriber(handle);
  unsubscribe();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain,
                                CUpti_CallbackId id) {
  require_subscriber(handle);
  switch_of(domain, id) = enable != 0;
  update_traced_calls();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
  require_subscriber(handle);
  for (auto& callback : callbacks_of(domain)) callback = enable != 0;
  update_traced_calls();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableAllDomains(uint32_t enable, CUpti_SubscriberHandle handle) {
  for (int domain = CUPTI_CB_DOMAIN_DRIVER_API; domain < CUPTI_CB_DOMAIN_SIZE; ++domain) {
    if (domain == CUPTI_CB_DOMAIN_STATE && failures::version() < kFirstVersionWithState) continue;
    api::cuptiEnableDomain(enable, handle, static_cast<CUpti_CallbackDomain>(domain));
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackState(uint32_t* enable, CUpti_SubscriberHandle handle,
                                  CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  require_subscriber(handle);
  return answer(enable, switch_of(domain, id).load());
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  const char* found = callback_name(domain, id);
  return found != nullptr ? answer(name, found) : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetContextId(CUcontext context, uint32_t* id) {
  return context != nullptr ? answer(id, context->id) : CUPTI_ERROR_INVALID_CONTEXT;
}

CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t* id) {
  return answer(id, given_or_current(context)->device);
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t per_thread, uint32_t* id) {
  if (stream == nullptr && per_thread != 0) stream = CU_STREAM_PER_THREAD;
  stream = attach().resolve_stream(context, stream);
  return stream != nullptr ? answer(id, stream->id) : CUPTI_ERROR_INVALID_STREAM;
}

CUptiResult cuptiGetStreamId(CUcontext context, CUstream stream, uint32_t* id) {
  return api::cuptiGetStreamIdEx(context, stream, 0, id);
}

CUptiResult cuptiGetGraphId(CUgraph graph, uint32_t* id) { return id_of(graph, id); }
CUptiResult cuptiGetGraphExecId(CUgraphExec executable, uint32_t* id) { return id_of(executable, id); }
CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t* id) { return id_of(node, id); }

}  // namespace api
}  // namespace nullgpu
