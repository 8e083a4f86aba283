// PyTorch marks optimizer steps and DataLoader fetches with record_function, profiler on or off, and runs
// every backward pass through Engine::execute. These wrappers record where each starts and ends.
//
// They are defined by mangled name, so a PyTorch whose parameters differ (the old std::string, or
// c10::optional) never calls them. They pass each call on unchanged, and hold no object with a destructor
// while they do: see backward_unwinds().
#include <unwind.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "shim/capture/hook.h"
#include "shim/loader/elf_object.h"
#include "shim/loader/scope.h"
#include "shim/record/recorder.h"
#include "shim/session.h"

namespace fastmon::shim {

// Stands for any class that is returned in memory, as smart pointers and vectors are. PyTorch builds it in
// the caller's place. The copy constructor has no definition, so a copy would fail to link.
struct TorchResult {
  TorchResult(const TorchResult&);
  uintptr_t first_word;
};

using torch_enter_type = TorchResult(const std::string& name, const void* arguments);
using torch_end_type = void(void* scope);
using torch_backward_type = TorchResult(void* engine, const void* roots, const void* inputs, bool keep_graph,
                                        bool create_graph, bool accumulate, const void* outputs);

#define FASTMON_DECLARE_MANGLED(wrapper, symbol) FASTMON_EXPORT wrapper##_type wrapper __asm__(#symbol);
FASTMON_TORCH_MARK_HOOKS(FASTMON_DECLARE_MANGLED)

namespace {

// A mangled name hides the return type. This sibling's name shows that the handle is a
// c10::intrusive_ptr<PythonRecordFunction>.
constexpr const char* kHandleTypeWitness =
    "_ZN5torch8autograd8profiler30_call_end_callbacks_on_fut_newERKN3c1013intrusive_ptrINS1_20PythonRecordFu"
    "nctionENS2_6detail34intrusive_target_default_null_typeIS4_EEEERKNS3_INS2_6ivalue6FutureENS6_ISC_EEEE";

// A handle's RecordFunction follows its reference counts, and is too large for another to start this close.
constexpr uintptr_t kLargestScopeOffset = 64;
constexpr size_t kLongestMarkName = 200;

// A thread's marks that have not ended. Deeper ones are left out whole.
struct OpenMarks {
  static constexpr size_t kMost = 8;

  std::array<uintptr_t, kMost> handles;
  std::array<AnnotationKind, kMost> kinds;
  uint8_t count;
};

[[gnu::tls_model("initial-exec")]] constinit thread_local OpenMarks open_marks{};

// A mark never starts the recording: a process that uses only the CPU leaves no trace.
bool wants_marks() { return recorder.wants_marks.load(std::memory_order_relaxed) && is_recording(); }

// Whether each start can be matched with its end. A tool ahead of the shim may call PyTorch's end() directly.
bool can_pair_marks() {
  static const bool can =
      !is_defined_ahead_of_shim(hooks[hook_index::torch_end].name()) &&
      any_loaded([](const auto& info) { return ElfObject(info).definition(kHandleTypeWitness) != nullptr; });
  return can;
}

void record_mark(Mark mark, std::string_view name = {}) {
  mark.name_bytes = static_cast<uint16_t>(std::min(name.size(), kLongestMarkName));
  record(
      -1, [&] { return mark; }, this_thread.clock.read_ns(), mark.name_bytes,
      [&](std::byte* to) { std::copy_n(name.data(), mark.name_bytes, reinterpret_cast<char*>(to)); });
}

[[gnu::noinline]] void open_mark(uintptr_t handle, std::string_view name) noexcept {
  const bool updates = name.starts_with("Optimizer.step#");
  if (!updates && !name.starts_with("enumerate(DataLoader)#")) return;
  OpenMarks& open = open_marks;
  if (open.count == OpenMarks::kMost || !can_pair_marks()) return;
  const AnnotationKind kind = updates ? AnnotationKind::kOptimizer : AnnotationKind::kDataLoader;
  open.handles[open.count] = handle;
  open.kinds[open.count++] = kind;
  record_mark({.kind = kind}, name);
}

// PyTorch ends a scope again in its destructor, by when it is no longer listed.
[[gnu::noinline]] void close_mark(uintptr_t scope) noexcept {
  OpenMarks& open = open_marks;
  for (size_t index = 0; index < open.count; ++index) {
    if (scope - open.handles[index] > kLargestScopeOffset) continue;
    record_mark({.kind = open.kinds[index], .ends = true});
    open.handles[index] = open.handles[--open.count];
    open.kinds[index] = open.kinds[open.count];
    return;
  }
}

[[gnu::noinline]] void mark_backward(bool ends) noexcept {
  record_mark({.kind = AnnotationKind::kBackward, .ends = ends}, ends ? "" : "Engine::execute");
}

// Without PyTorch's function there is no result to give, and the loader would have ended the job as well.
template <typename Function>
Function* required(Function* function) {
  if (function == nullptr) std::abort();
  return function;
}

// The unwinder calls this, as a personality routine, when an exception leaves run_marked_backward(). A
// destructor would not do: it would hand the state of the job's unwinder to the shim's static copy, which can
// abort on it. This reads none of that state.
_Unwind_Reason_Code backward_unwinds(int, _Unwind_Action actions) __asm__("fastmon_backward_unwinds");

[[gnu::used]] _Unwind_Reason_Code backward_unwinds(int, _Unwind_Action actions) {
  if ((actions & _UA_CLEANUP_PHASE) != 0) mark_backward(true);
  return _URC_CONTINUE_UNWIND;
}

template <typename... Arguments>
[[gnu::noinline]] TorchResult run_marked_backward(decltype(&torch_backward) real, Arguments... arguments) {
  asm(".cfi_personality 0x1b, fastmon_backward_unwinds");  // 0x1b: the address is a 32-bit offset.
  mark_backward(false);
  TorchResult gradients = real(arguments...);
  mark_backward(true);
  return gradients;
}

}  // namespace

TorchResult torch_enter(const std::string& name, const void* arguments) {
  TorchResult handle = required(FASTMON_REAL(torch_enter, FASTMON_CALLER))(name, arguments);
  if (wants_marks()) open_mark(handle.first_word, name);
  return handle;
}

// This runs for every node of a backward pass, and under a profiler for every operator.
[[gnu::hot]] void torch_end(void* scope) {
  if (open_marks.count != 0) close_mark(reinterpret_cast<uintptr_t>(scope));
  required(FASTMON_REAL(torch_end, FASTMON_CALLER))(scope);
}

TorchResult torch_backward(void* engine, const void* roots, const void* inputs, bool keep_graph,
                           bool create_graph, bool accumulate, const void* outputs) {
  const auto real = required(FASTMON_REAL(torch_backward, FASTMON_CALLER));
  if (!wants_marks()) return real(engine, roots, inputs, keep_graph, create_graph, accumulate, outputs);
  return run_marked_backward(real, engine, roots, inputs, keep_graph, create_graph, accumulate, outputs);
}

}  // namespace fastmon::shim
