// A plugin with one step of a loop on the pretend PyTorch.
#include <cuda.h>

#include <cstdio>
#include <stdexcept>

#include "pretend_torch.h"

namespace {

template <typename Work>
void marked(const char* name, const Work& work) {
  const auto handle = torch::autograd::profiler::record_function_enter_new(name, "arguments");
  work();
  handle->record.end();
}

void allocate() {
  CUdeviceptr memory = 0;
  cuMemAlloc(&memory, 4096);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void train(bool uses_cuda) {
  if (uses_cuda) {
    CUcontext context = nullptr;
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    allocate();
  }
  marked("enumerate(DataLoader)#Loader.__next__", [] {});
  torch::autograd::Engine engine;
  std::printf("%d\n", engine.execute({{}, {}}, {{42}}, true, false, true, {{}}).at(0).value);
  try {
    engine.execute({}, {}, false, true, false, {});
  } catch (const std::runtime_error& error) {
    std::printf("%s\n", error.what());
  }
  marked("Optimizer.step#Outer.step", [&] {
    marked("Optimizer.zero_grad#Inner.zero_grad", [] {});
    marked("Optimizer.step#Inner.step", [] {});
    if (uses_cuda) allocate();
  });
}
