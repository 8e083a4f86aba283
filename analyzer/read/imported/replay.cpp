// Turns a recording into events: spans, launches and memory records merged by time.
#include <algorithm>
#include <set>
#include <utility>

#include "analyzer/read/imported/phases.h"
#include "analyzer/read/imported/recording.h"
#include "analyzer/read/imported/submissions.h"
#include "fastmon/kernel_table.h"

#include "fastmon/modelled_marker.h"

namespace fastmon {
namespace {

// What a kernel's name adds to the op that launched it.
struct KernelHints {
  explicit KernelHints(std::string_view name) {
    const KernelInfo info = describe_kernel(name);
    multiplies = info.multiplies;
    tensor_cores = info.tensor_cores;
    matrix = info.kind == KernelClass::kMatrix;
    communicates = info.kind == KernelClass::kCommunication;
    collective = info.collective;
    input_type = info.input_type;
    sparse = info.has(KernelTrait::kSparse);
    data_gradient = info.has(KernelTrait::kDataGradient);
    filter_gradient = info.has(KernelTrait::kFilterGradient);
  }

  bool multiplies, tensor_cores, matrix, communicates, sparse, data_gradient, filter_gradient;
  CollectiveKind collective;
  DataType input_type;
  KernelId in_convolution = 0;  // A second id for a matrix kernel, where convolutions launch it.
};

// What was launched under one span.
struct SpanWork {
  CallId call = 0;
  KernelId first = 0, last = 0;  // Of the kernels that multiply.
  int16_t device = -1;           // -1: it launched nothing.
  uint8_t multiplying = 0;       // Counts no higher than two.
  bool sparse = false;
};

// Tells the gradients of a checkpoint's inputs from those of its parameters.
class Checkpoints {
 public:
  void forward(const CheckpointOp& checkpoint) { waiting_.push_back(&checkpoint); }

  void backward(int64_t end_ns) {
    end_ns_ = end_ns;
    if (waiting_.empty()) return;
    inputs_ = waiting_.back()->inputs;
    waiting_.pop_back();
  }

  bool take_input(const Gradient& gradient, int64_t time_ns) {
    const auto input = std::ranges::find(inputs_, gradient.shape);
    // An argument that is no tensor has the empty shape too.
    if (time_ns > end_ns_ || input == inputs_.end() || input->empty()) return false;
    inputs_.erase(input);
    return true;
  }

 private:
  std::vector<const CheckpointOp*> waiting_;
  std::vector<Sizes> inputs_;
  int64_t end_ns_ = 0;
};

class Replayer {
 public:
  Replayer(Recording& recording, EventSink& sink)
      : recording_(recording),
        sink_(sink),
        submissions_(join_submissions(recording)),
        phases_(recording, submissions_.list),
        work_(recording.spans.size()) {
    for (std::string& name : recording.kernel_names) {
      kernels_.emplace_back(name);
      names_.push_back({static_cast<KernelId>(names_.size()), std::move(name)});
    }
    std::ranges::stable_sort(recording.memory, {}, &MemoryRecord::time_ns);
    find_devices();
    for (const Submission& submission : submissions_.list) tally(submission);
  }

  void run() {
    const auto& spans = recording_.spans;
    const auto& memory = recording_.memory;
    const auto& launches = submissions_.list;
    // The GPU's records come last in a file, so a cut leaves ops whose work is missing.
    const int64_t last_ns = recording_.cut_off && !launches.empty() ? launches.back().time_ns : INT64_MAX - 1;
    bool begun = false;
    for (size_t span = 0, launch = 0, change = 0;;) {
      const int64_t span_ns =
          span < spans.size() && spans[span].start_ns <= last_ns ? spans[span].start_ns : INT64_MAX;
      const int64_t change_ns = change < memory.size() ? memory[change].time_ns : INT64_MAX;
      const int64_t launch_ns = launch < launches.size() ? launches[launch].time_ns : INT64_MAX;
      const int64_t next_ns = std::min({span_ns, change_ns, launch_ns});
      if (next_ns != INT64_MAX) now_ns_ = next_ns;
      if (!std::exchange(begun, true)) begin();
      if (next_ns == INT64_MAX) break;
      if (next_ns == span_ns) {
        send_span(static_cast<uint32_t>(span++));
      } else if (next_ns == change_ns) {
        send_memory(memory[change++]);
      } else {
        send_launch(launches[launch++]);
      }
    }
    if (inferred_convolutions_) {
      send_to_process(
          Notice{"inferred_convolutions",
                 "This trace does not record convolutions' strides or which gradients they make, so "
                 "their FLOPs are inferred from the ops and kernels around them."});
    }
  }

 private:
  struct Thread {
    int16_t device = -1;  // Of its last launch.
    uint32_t stream = 0;
    CallId group = 0;  // Of sends and receives that wait for their one kernel.
  };

  const Op& op_of(uint32_t span) const { return recording_.ops[recording_.spans[span].op]; }

  const GpuRecord* record_of(const Submission& submission) const {
    return submission.records == 0 ? nullptr : &recording_.gpu[submission.first_record];
  }

  void find_devices() {
    std::map<int16_t, int64_t> records;
    for (const GpuRecord& record : recording_.gpu) ++records[record.device];
    if (records.empty()) {
      for (const MemoryRecord& record : recording_.memory) ++records[record.device];
    }
    if (records.empty()) records[0] = 0;
    main_device_ =
        std::ranges::max_element(records, {}, [](const auto& entry) { return entry.second; })->first;
    for (const auto& [device, count] : records) devices_.insert(device);
  }

  KernelId as_convolution(KernelId kernel) {
    if (kernels_[kernel].in_convolution == 0) {
      const auto id = static_cast<KernelId>(kernels_.size());
      kernels_[kernel].in_convolution = id;
      kernels_.push_back(kernels_[kernel]);
      names_.push_back({id, names_[kernel].name, true});
    }
    return kernels_[kernel].in_convolution;
  }

  void tally(const Submission& submission) {
    const GpuRecord* record = record_of(submission);
    const KernelId kernel = record ? record->kernel : 0;
    const int16_t device = record ? record->device : main_device_;
    if (submission.collective != kNoSpan && kernels_[kernel].communicates) {
      work_[submission.collective].device = device;
    }
    if (submission.work == kNoSpan) return;
    SpanWork& work = work_[submission.work];
    work.device = device;
    if (kernels_[kernel].matrix && std::holds_alternative<ConvolutionOp>(op_of(submission.work))) {
      recording_.gpu[submission.first_record].kernel = as_convolution(kernel);
    }
    work.sparse |= kernels_[kernel].sparse;
    if (!kernels_[kernel].multiplies) return;
    if (work.multiplying == 0) work.first = kernel;
    work.last = kernel;
    work.multiplying = work.multiplying == 0 ? 1 : 2;
  }

  void send_to_process(auto what) { sink_.add({now_ns_, 0, -1, Phase::kUnknown, std::move(what)}); }

  void send(uint32_t thread, int16_t device, auto what) {
    sink_.add({now_ns_, thread, device, phases_.at(thread, now_ns_), std::move(what)});
  }

  int16_t device_of(uint32_t thread) {
    const int16_t device = threads_[thread].device;
    return device < 0 ? main_device_ : device;
  }

  void begin() {
    for (const int16_t device : devices_)
      recording_.process.modelled |= is_modelled_card(recording_.devices[device].memory_bytes);
    sink_.begin(recording_.process);
    for (const int16_t device : devices_) send(0, device, recording_.devices[device]);
    for (Notice& notice : recording_.notices) send_to_process(std::move(notice));
    for (size_t id = 1; id < names_.size(); ++id) send_to_process(std::move(names_[id]));
  }

  void send_memory(const MemoryRecord& record) {
    if (!devices_.contains(record.device)) return;
    const TensorMemory& change = record.change;
    if (record.kind == MemoryRecord::Kind::kTensor) {
      send(record.thread, record.device, change);
    } else if (record.kind == MemoryRecord::Kind::kDriver) {
      send(record.thread, record.device, DeviceMemory{change.address, change.bytes});
    } else {
      send(record.thread, record.device,
           OutOfMemory{change.bytes, change.allocated_bytes, change.reserved_bytes});
    }
  }

  void send_span(uint32_t index) {
    const OpSpan& span = recording_.spans[index];
    const Op& op = recording_.ops[span.op];
    if (const auto* annotation = std::get_if<Annotation>(&op)) {
      send(span.thread, -1, Annotation{annotation->kind, span.end_ns, annotation->name});
    } else if (const auto* gradient = std::get_if<Gradient>(&op)) {
      if (!checkpoints_.take_input(*gradient, now_ns_)) send(span.thread, device_of(span.thread), *gradient);
    } else if (const auto* checkpoint = std::get_if<CheckpointOp>(&op)) {
      checkpoints_.forward(*checkpoint);
    } else if (const auto* node = std::get_if<BackwardOp>(&op)) {
      if (node->of_checkpoint) checkpoints_.backward(span.end_ns);
    } else if (std::holds_alternative<Synchronize>(op)) {
      send(span.thread, device_of(span.thread), Synchronize{span.end_ns});
    } else if (const auto* collective = std::get_if<CollectiveOp>(&op)) {
      if (work_[index].device < 0 && !submissions_.superseded[index])
        send_kernelless(span.thread, *collective);
    }
  }

  // A group of one rank launches nothing, and batched sends and receives share a later kernel.
  void send_kernelless(uint32_t thread, const CollectiveOp& op) {
    const CollectiveKind kind = op.collective.kind;
    const bool batched = kind == CollectiveKind::kSend || kind == CollectiveKind::kReceive;
    CallId& group = threads_[thread].group;
    if (batched && group == 0) group = ++last_call_;
    send_collective(thread, device_of(thread), op.collective, batched ? group : ++last_call_);
  }

  CallId send_collective(uint32_t thread, int16_t device, Collective collective, CallId call) {
    if (collective.communicator != 0 && announced_.emplace(device, collective.communicator).second) {
      send(thread, device, recording_.communicators[collective.communicator - 1]);
    }
    collective.call = call;
    send(thread, device, collective);
    return call;
  }

  // From the best source there is: the op, the kernel's own arguments, a label, or the kernel's name.
  CallId collective_call(const Submission& submission, const GpuRecord& record) {
    const auto announce = [&](const Collective& collective) {
      return send_collective(submission.thread, record.device, collective, ++last_call_);
    };
    const CallId group = std::exchange(threads_[submission.thread].group, 0);
    const auto* own = std::get_if<CollectiveOp>(&recording_.ops[record.collective]);
    if (submission.collective != kNoSpan) {
      const auto& op = std::get<CollectiveOp>(op_of(submission.collective));
      CallId& call = work_[submission.collective].call;
      if (call == 0) call = announce(op.label_only && own ? own->collective : op.collective);
      return call;
    }
    if (group != 0) return group;
    return announce(own ? own->collective : Collective{.kind = kernels_[record.kernel].collective});
  }

  DataType type_on(KernelId kernel, DataType type) const {
    if (type == DataType::kUnknown) type = kernels_[kernel].input_type;
    return type == DataType::kF32 && kernels_[kernel].tensor_cores ? DataType::kTf32 : type;
  }

  void send_convolution(uint32_t thread, ConvolutionOp op, const SpanWork& work) {
    const auto send_pass = [&](ConvolutionPass pass, KernelId kernel) {
      Convolution convolution = op.shape;
      convolution.call = work.call;
      convolution.pass = pass;
      convolution.type = type_on(kernel, convolution.type);
      send(thread, work.device, convolution);
    };
    inferred_convolutions_ |= op.output_inferred;
    if (!op.backward) return send_pass(op.shape.pass, work.first);
    if (!op.data && !op.filter) {
      // A first layer makes no data gradient and a frozen one no filter gradient. The data's comes first.
      const KernelHints &first = kernels_[work.first], &last = kernels_[work.last];
      op.data = !first.filter_gradient && (work.multiplying != 1 || first.data_gradient);
      op.filter = !last.data_gradient;
      inferred_convolutions_ = true;
    }
    if (op.data) send_pass(op.shape.pass, work.first);
    if (op.filter) send_pass(ConvolutionPass::kBackwardFilter, work.last);
  }

  CallId work_call(const Submission& submission) {
    SpanWork& work = work_[submission.work];
    const Op& op = op_of(submission.work);
    const auto* convolution = std::get_if<ConvolutionOp>(&op);
    // A sparse operand records its dense shape.
    const bool shapeless = work.sparse || (convolution && !convolution->output_known);
    if (work.call != 0 || shapeless || submissions_.superseded[submission.work]) return work.call;

    work.call = ++last_call_;
    const auto send_one = [&](auto matmul) {
      matmul.call = work.call;
      matmul.type = type_on(work.first, matmul.type);
      send(submission.thread, work.device, matmul);
    };
    if (convolution) send_convolution(submission.thread, *convolution, work);
    if (const auto* found = std::get_if<Gemm>(&op)) {
      // Checkpointing runs the forward pass again inside whichever node first needs its results.
      const OpSpan& span = recording_.spans[submission.work];
      Gemm gemm = *found;
      gemm.gradient = !span.differentiable && phases_.in_matmul_gradient(span.thread, span.start_ns);
      gemm.transposes_unknown &= !gemm.gradient && !span.differentiable;
      send_one(gemm);
    }
    if (const auto* attention = std::get_if<Attention>(&op)) send_one(*attention);
    return work.call;
  }

  // Traces do not name the graph, so replays of the same nodes count as one graph. Their order may vary.
  uint32_t graph_id(const Submission& submission) {
    uint64_t nodes = 0;
    for (uint32_t i = 0; i < submission.records; ++i) {
      nodes += hash_text("", recording_.gpu[submission.first_record + i].kernel);
    }
    return graphs_.try_emplace(nodes, graphs_.size() + 1).first->second;
  }

  void send_launch(const Submission& submission) {
    const GpuRecord* record = record_of(submission);
    Thread& thread = threads_[submission.thread];
    if (record) thread.device = record->device;
    if (record) thread.stream = record->stream;

    Launch launch{
        .call_seen = submission.call_seen, .correlation = ++last_correlation_, .stream = thread.stream};
    if (submission.graph) {
      launch.kind = LaunchKind::kGraph;
      launch.graph = graph_id(submission);
    } else if (record) {
      launch.kind = record->kind;
      launch.direction = record->direction;
      launch.kernel = record->kernel;
      launch.size = record->size;
    }
    if (record && kernels_[launch.kernel].communicates) {
      launch.call = collective_call(submission, *record);
    } else if (submission.work != kNoSpan) {
      launch.call = work_call(submission);
    }
    send(submission.thread, device_of(submission.thread), launch);

    for (uint32_t i = 0; i < submission.records; ++i) {
      const GpuRecord& ran = recording_.gpu[submission.first_record + i];
      send(submission.thread, ran.device,
           GpuTime{launch.correlation, ran.kind, ran.kernel, ran.stream, ran.start_ns, ran.end_ns});
    }
  }

  Recording& recording_;
  EventSink& sink_;
  Submissions submissions_;
  Phases phases_;
  Checkpoints checkpoints_;
  std::vector<SpanWork> work_;        // By span.
  std::vector<KernelHints> kernels_;  // By KernelId, as are the names.
  std::vector<KernelName> names_;
  std::set<int16_t> devices_;
  std::set<std::pair<int16_t, uint32_t>> announced_;  // Communicators, by device.
  std::unordered_map<uint32_t, Thread> threads_;
  std::unordered_map<uint64_t, uint32_t> graphs_;
  int16_t main_device_ = 0;
  int64_t now_ns_ = 0;
  CallId last_call_ = 0;
  uint32_t last_correlation_ = 0;
  bool inferred_convolutions_ = false;
};

}  // namespace

void replay(Recording recording, EventSink& sink) { Replayer(recording, sink).run(); }

}  // namespace fastmon
