// cuDNN's backend API: descriptors, heuristics and plans.
#include <algorithm>
#include <charconv>

#include "nullgpu/cudnn/descriptor.h"

namespace nullgpu {
namespace {

using Attribute = Descriptor::Attribute;

Descriptor& descriptor_of(cudnnBackendDescriptor_t handle) {
  require(handle != nullptr, CUDNN_STATUS_BAD_PARAM_NULL_POINTER);
  return *static_cast<Descriptor*>(handle);
}

const Descriptor& finalized(cudnnBackendDescriptor_t handle) {
  require(descriptor_of(handle).finalized, CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED);
  return descriptor_of(handle);
}

size_t element_bytes(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR:
      return 1;
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR:
      return 8;
    case CUDNN_TYPE_FRACTION:
      return sizeof(cudnnFraction_t);
    default:
      return 4;
  }
}

template <class Value>
Attribute scalar(cudnnBackendAttributeType_t type, Value value) {
  return {type, std::string(reinterpret_cast<const char*>(&value), sizeof value)};
}

Attribute nesting(Descriptor descriptor) {
  return {CUDNN_TYPE_BACKEND_DESCRIPTOR, {}, {std::make_shared<Descriptor>(std::move(descriptor))}};
}

// A plan's JSON is a list of names and times: [["name",1e-05],...].
std::string to_json(const std::vector<PlannedKernel>& kernels) {
  std::string json = "[";
  for (const PlannedKernel& kernel : kernels) {
    char number[32];
    json += (json.size() > 1 ? ",[\"" : "[\"") + kernel.name + "\",";
    json.append(number, std::to_chars(number, std::end(number), kernel.seconds).ptr) += ']';
  }
  return json + "]";
}

std::vector<PlannedKernel> from_json(std::string_view json) {
  std::vector<PlannedKernel> kernels;
  for (size_t name = 0; (name = json.find("[\"", name)) != std::string_view::npos;) {
    name += 2;
    const size_t end = json.find("\",", name);
    require_valid(end != std::string_view::npos);
    PlannedKernel& kernel = kernels.emplace_back(PlannedKernel{std::string(json.substr(name, end - name))});
    require_valid(std::from_chars(json.begin() + end + 2, json.end(), kernel.seconds).ec == std::errc{});
  }
  require_valid(!kernels.empty());
  return kernels;
}

// Fills in what cuDNN works out itself. The engines need no workspace and have no knobs.
void complete(Descriptor& descriptor);

Descriptor configuration(const Attribute* graph, int64_t index) {
  Descriptor engine{CUDNN_BACKEND_ENGINE_DESCRIPTOR};
  engine.attributes[CUDNN_ATTR_ENGINE_GLOBAL_INDEX] = scalar(CUDNN_TYPE_INT64, index);
  if (graph != nullptr) engine.attributes[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] = *graph;
  complete(engine);
  Descriptor config{CUDNN_BACKEND_ENGINECFG_DESCRIPTOR};
  config.attributes[CUDNN_ATTR_ENGINECFG_ENGINE] = nesting(std::move(engine));
  complete(config);
  return config;
}

void complete_heuristics(Descriptor& heuristics) {
  const int64_t engines = count_engines(heuristics.child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH));
  Attribute results{CUDNN_TYPE_BACKEND_DESCRIPTOR};
  for (int64_t index = 0; index < engines; ++index) {
    results.nested.push_back(std::make_shared<Descriptor>(
        configuration(&heuristics.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH), index)));
  }
  heuristics.attributes[CUDNN_ATTR_ENGINEHEUR_RESULTS] = std::move(results);
}

void complete_plan(Descriptor& plan) {
  auto& attributes = plan.attributes;
  if (attributes.contains(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION)) {
    // A restored plan has lost its graph.
    plan.kernels = from_json(plan.at(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION).bytes);
    attributes[CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG] = nesting(configuration(nullptr, 0));
  } else {
    const Descriptor& engine =
        plan.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).child(CUDNN_ATTR_ENGINECFG_ENGINE);
    plan.kernels = plan_kernels(engine.child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH),
                                engine.values<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX).front());
    attributes[CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION] = {CUDNN_TYPE_CHAR,
                                                                 to_json(plan.kernels) + '\0'};
  }
  attributes[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE] = scalar(CUDNN_TYPE_INT64, int64_t{0});
}

void complete(Descriptor& descriptor) {
  auto& attributes = descriptor.attributes;
  switch (descriptor.type) {
    case CUDNN_BACKEND_TENSOR_DESCRIPTOR:
      require_valid(descriptor.at(CUDNN_ATTR_TENSOR_DIMENSIONS).bytes.size() ==
                    descriptor.at(CUDNN_ATTR_TENSOR_STRIDES).bytes.size());
      attributes.try_emplace(CUDNN_ATTR_TENSOR_IS_VIRTUAL, scalar(CUDNN_TYPE_BOOLEAN, false));
      attributes.try_emplace(CUDNN_ATTR_TENSOR_IS_BY_VALUE, scalar(CUDNN_TYPE_BOOLEAN, false));
      break;
    case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR:
      attributes[CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT] =
          scalar(CUDNN_TYPE_INT64, count_engines(descriptor));
      break;
    case CUDNN_BACKEND_ENGINE_DESCRIPTOR:
      attributes[CUDNN_ATTR_ENGINE_KNOB_INFO] = {CUDNN_TYPE_BACKEND_DESCRIPTOR};
      attributes[CUDNN_ATTR_ENGINE_NUMERICAL_NOTE] =
          uses_tensor_cores(descriptor.values<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX).front())
              ? scalar(CUDNN_TYPE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TENSOR_CORE)
              : Attribute{CUDNN_TYPE_NUMERICAL_NOTE};
      attributes[CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE] = {CUDNN_TYPE_BEHAVIOR_NOTE};
      break;
    case CUDNN_BACKEND_ENGINECFG_DESCRIPTOR:
      attributes.try_emplace(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, Attribute{CUDNN_TYPE_BACKEND_DESCRIPTOR});
      attributes[CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE] = scalar(CUDNN_TYPE_INT64, int64_t{0});
      attributes[CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED] = scalar(CUDNN_TYPE_INT32, int32_t{0});
      break;
    case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR:
      complete_heuristics(descriptor);
      break;
    case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
      complete_plan(descriptor);
      break;
    default:
      break;
  }
  descriptor.finalized = true;
}

}  // namespace

namespace api {

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* handle) {
  require_valid(handle != nullptr);
  return answer(handle, new Descriptor{type});
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  delete static_cast<Descriptor*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  require_valid(!descriptor_of(handle).finalized);
  complete(descriptor_of(handle));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* elements) {
  Descriptor& descriptor = descriptor_of(handle);
  require(!descriptor.finalized, CUDNN_STATUS_NOT_INITIALIZED);
  require_valid(count == 0 || (count > 0 && elements != nullptr));
  Attribute attribute{type};
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    for (int64_t index = 0; index < count; ++index) {
      attribute.nested.push_back(
          std::make_shared<Descriptor>(finalized(static_cast<void* const*>(elements)[index])));
    }
  } else if (count > 0) {
    attribute.bytes.assign(static_cast<const char*>(elements), count * element_bytes(type));
  }
  descriptor.attributes[name] = std::move(attribute);
  return CUDNN_STATUS_SUCCESS;
}

// A nested descriptor is copied into one that the caller has created.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t capacity, int64_t* count,
                                       void* elements) {
  const Descriptor& descriptor = descriptor_of(handle);
  require(descriptor.finalized, CUDNN_STATUS_NOT_INITIALIZED);
  require(name != CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_STATUS_NOT_SUPPORTED);
  const Attribute& attribute = descriptor.at(name);
  require_valid(attribute.type == type && capacity >= 0);
  const bool nested = type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  size_t given = nested ? attribute.nested.size() : attribute.bytes.size() / element_bytes(type);
  if (elements != nullptr && capacity > 0) {
    given = std::min<size_t>(given, capacity);
    if (!nested) attribute.bytes.copy(static_cast<char*>(elements), given * element_bytes(type));
    for (size_t index = 0; nested && index < given; ++index) {
      auto* destination = static_cast<Descriptor**>(elements)[index];
      require_valid(destination != nullptr && destination->type == attribute.nested[index]->type);
      *destination = *attribute.nested[index];
    }
  }
  if (count != nullptr) *count = static_cast<int64_t>(given);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) {
  require(finalized(plan).type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR &&
              finalized(pack).type == CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
          CUDNN_STATUS_BAD_PARAM_DESCRIPTOR_TYPE);
  for (const PlannedKernel& kernel : finalized(plan).kernels) run(handle, kernel);
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace api
}  // namespace nullgpu
