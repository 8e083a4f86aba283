// Prints what it is given, so that a test sees any change to a call.
#include "pretend_torch.h"

#include <cstdio>
#include <stdexcept>

void at::RecordFunction::end() { std::printf("end %s\n", name.c_str()); }

namespace torch::autograd {

std::vector<at::Tensor> Engine::execute(const std::vector<Edge>& roots, const std::vector<at::Tensor>& inputs,
                                        bool keep_graph, bool create_graph, bool accumulate,
                                        const std::vector<Edge>& outputs) {
  std::printf("execute %zu %d %d %d %zu\n", roots.size(), keep_graph, create_graph, accumulate,
              outputs.size());
  if (inputs.empty()) throw std::runtime_error("no inputs");
  return inputs;
}

profiler::Handle profiler::record_function_enter_new(const std::string& name,
                                                     const std::optional<std::string>& arguments) {
  std::printf("enter %s %s\n", name.c_str(), arguments.value_or("-").c_str());
  auto scope = std::make_unique<PythonRecordFunction>();
  scope->record.name = name;
#ifdef OTHER_HANDLE
  return {7, std::move(scope)};
#else
  return {std::move(scope)};
#endif
}

void profiler::_call_end_callbacks_on_fut_new(const Handle&, const c10::intrusive_ptr<c10::ivalue::Future>&) {
}

}  // namespace torch::autograd
