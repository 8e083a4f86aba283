// Another preloaded tool that wraps PyTorch's marks. It prints a line for each call that it hears.
#include <dlfcn.h>

#include <cstdio>

#include "pretend_torch.h"

namespace {

// The next definition of the function at `own`. A library that was opened privately has to be asked by name.
template <typename Function>
Function* next_after(const void* own) {
  Dl_info wrapper{};
  dladdr(own, &wrapper);
  std::printf("tool %s\n", wrapper.dli_sname);
  void* next = dlsym(RTLD_NEXT, wrapper.dli_sname);
  if (next == nullptr)
    next = dlsym(dlopen("libpretend_torch.so", RTLD_LAZY | RTLD_NOLOAD), wrapper.dli_sname);
  return reinterpret_cast<Function*>(next);
}

[[gnu::noinline]] const void* here() { return __builtin_return_address(0); }

}  // namespace

void at::RecordFunction::end() { next_after<void(RecordFunction*)>(here())(this); }

namespace torch::autograd {

using Tensors = std::vector<at::Tensor>;
using Edges = std::vector<Edge>;

Tensors Engine::execute(const Edges& roots, const Tensors& inputs, bool keep_graph, bool create_graph,
                        bool accumulate, const Edges& outputs) {
  using Execute = Tensors(Engine*, const Edges&, const Tensors&, bool, bool, bool, const Edges&);
  return next_after<Execute>(here())(this, roots, inputs, keep_graph, create_graph, accumulate, outputs);
}

profiler::Handle profiler::record_function_enter_new(const std::string& name,
                                                     const std::optional<std::string>& arguments) {
  return next_after<decltype(record_function_enter_new)>(here())(name, arguments);
}

}  // namespace torch::autograd
