// The functions of PyTorch that carry its marks, with their real names and parameters.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace at {

struct Tensor {
  int value;
};

struct RecordFunction {
  ~RecordFunction() { end(); }
  void end();

  std::string name;
  char rest[300];
};

}  // namespace at

namespace c10 {

namespace detail {
template <typename>
struct intrusive_target_default_null_type;
}
namespace ivalue {
struct Future;
}

template <typename Target, typename = detail::intrusive_target_default_null_type<Target>>
struct intrusive_ptr : std::unique_ptr<Target> {};

}  // namespace c10

namespace torch::autograd {

struct Edge {};

struct Engine {
  // Throws if there are no inputs.
  std::vector<at::Tensor> execute(const std::vector<Edge>& roots, const std::vector<at::Tensor>& inputs,
                                  bool keep_graph, bool create_graph, bool accumulate,
                                  const std::vector<Edge>& outputs);
};

namespace profiler {

struct PythonRecordFunction {
  long counts[2];
  at::RecordFunction record;
};

#ifdef OTHER_HANDLE
struct Handle {
  long number;
  std::shared_ptr<PythonRecordFunction> target;

  PythonRecordFunction* operator->() const { return target.get(); }
};
#else
using Handle = c10::intrusive_ptr<PythonRecordFunction>;
#endif

Handle record_function_enter_new(const std::string& name, const std::optional<std::string>& arguments);
void _call_end_callbacks_on_fut_new(const Handle&, const c10::intrusive_ptr<c10::ivalue::Future>&);

}  // namespace profiler
}  // namespace torch::autograd

#pragma GCC visibility pop
