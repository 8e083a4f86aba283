#include "analyzer/infer/tensors/tensor_inference.h"

#include <algorithm>
#include <utility>

#include "analyzer/infer/tensors/memory/leak.h"
#include "analyzer/infer/tensors/memory/memory_ledger.h"
#include "analyzer/infer/tensors/weights/carved_count.h"
#include "analyzer/infer/tensors/weights/gradient_count.h"
#include "analyzer/infer/tensors/weights/weight_watch.h"

namespace fastmon {
namespace {

constexpr int64_t kLargestAllocation = int64_t{1} << 44;
constexpr int64_t kCurveSteps = 3;  // By then the optimizer has its state.

bool is_work(const Event& event) {
  return event.as<Launch>() != nullptr || event.as<Operands>() != nullptr || event.as<Gemm>() != nullptr ||
         event.as<Collective>() != nullptr;
}

}  // namespace

struct TensorInference::State {
  explicit State(const KernelTable& kernels) : weights(kernels, live), gradients(kernels), carved(kernels) {}

  void add(const Segment& segment);
  void add(const Event& event, Phase phase);
  void add(const TensorMemory& memory);
  void release(LiveAllocations::iterator allocation, const TensorMemory& totals);
  void add_lone_pass(std::span<const Event> events);

  LiveAllocations live;
  MemoryLedger ledger;
  WeightWatch weights;
  GradientCount gradients;
  CarvedCount carved;
  Moment now;
  std::vector<StepTensors> steps;
  bool in_step = false, trains = false, allocator_reports = false, saw_operands = false;
};

void TensorInference::State::add(const Segment& segment) {
  if (!weights.has_model()) gradients.add(segment);
  carved.add(segment);
  if (segment.kind == SegmentKind::kRest && now.step == 0 && !weights.has_model())
    return add_lone_pass(segment.events);
  if (segment.kind != SegmentKind::kStep) {
    for (const Event& event : segment.events) add(event, Phase::kUnknown);
    return;
  }
  if (!std::exchange(in_step, true)) {
    ledger.begin_step(now);
    weights.begin_step(now.next_serial, segment.events);
    // Allocations show what they are for only while the dataflow is followed.
    if (!segment.partial &&
        (weights.following() ? weights.learning() : !saw_operands && now.step < kCurveSteps))
      ledger.curve().begin(now.step);
  } else {
    weights.continue_step(segment.events);
  }
  // The model may be freed right after its last step.
  const auto end_of_work = segment.unfinished
                               ? segment.events.end()
                               : std::find_if(segment.events.rbegin(), segment.events.rend(), is_work).base();
  for (const Event& event : std::span(segment.events.begin(), end_of_work)) add(event, event.phase);
  if (weights.following()) ledger.operands_traced_until(now.next_serial);
  if (segment.unfinished) return;

  const int64_t tokens = weights.end_work(), least_bytes = ledger.step().least_allocated_bytes;
  for (const Event& event : std::span(end_of_work, segment.events.end())) add(event, event.phase);
  ledger.curve().end();
  ledger.end_step(!segment.partial);
  steps.push_back(ledger.step());
  steps.back().least_allocated_bytes = least_bytes;
  steps.back().tokens = weights.has_model() ? tokens : carved.tokens();
  steps.back().changed_ns = weights.changed_ns();
  ++now.step;
  in_step = false;
}

// A job that runs its model once has no steps, yet shows its weights from its first matmul or lookup on.
void TensorInference::State::add_lone_pass(std::span<const Event> events) {
  const auto first = std::ranges::find_if(events, [](const Event& event) {
    const auto* operands = event.as<Operands>();
    return event.as<Gemm>() != nullptr || event.as<Convolution>() != nullptr ||
           (operands != nullptr && operands->layout == OperandLayout::kLookup);
  });
  const auto last = std::max(first, std::find_if(events.rbegin(), events.rend(), is_work).base());
  for (const Event& event : std::span(events.begin(), first)) add(event, Phase::kUnknown);
  if (first != last && saw_operands) weights.begin_step(now.next_serial, std::span(first, last));
  for (Event event : std::span(first, last)) {
    if (event.phase == Phase::kUnknown) event.phase = Phase::kForward;
    add(event, saw_operands ? event.phase : Phase::kUnknown);
  }
  if (weights.following()) weights.end_work();
  for (const Event& event : std::span(last, events.end())) add(event, Phase::kUnknown);
}

void TensorInference::State::add(const Event& event, Phase phase) {
  if (std::exchange(now.phase, phase) != phase) ledger.enter(now);
  trains = trains || phase == Phase::kBackward;
  if (const auto* tensor = event.as<TensorMemory>()) {
    allocator_reports = true;
    now.time_ns = event.time_ns;
    add(*tensor);
  } else if (const auto* device = event.as<DeviceMemory>()) {
    ledger.add(*device);
    now.time_ns = event.time_ns;
    // PyTorch's cudaMallocAsync backend reports nothing, but takes each tensor from the driver's pool.
    if (device->pooled && !device->failed && !allocator_reports)
      add(TensorMemory{device->address, device->bytes});
  } else if (event.as<OutOfMemory>() != nullptr) {
    ledger.give_up();
  } else {
    saw_operands = saw_operands || event.as<Operands>() != nullptr;
    weights.add(event, phase, now.next_serial);
  }
}

void TensorInference::State::add(const TensorMemory& memory) {
  if (memory.bytes == 0 || memory.bytes < -kLargestAllocation || memory.bytes > kLargestAllocation) return;
  if (memory.bytes < 0) return release(live.find(memory.address), memory);

  Allocation allocation{
      .address = memory.address, .bytes = memory.bytes, .serial = now.next_serial++, .born = now.phase};
  ledger.allocate(allocation, memory, now);
  if (memory.address == 0 || allocation.end() < allocation.address) return;
  // Only where frees were lost can a new allocation overlap live ones.
  auto next = live.lower_bound(allocation.address);
  if (next != live.begin() && allocation.address < std::prev(next)->second.end()) --next;
  for (; next != live.end() && next->first < allocation.end(); next = live.erase(next))
    weights.freed(next->second);
  weights.allocated(live.emplace_hint(next, allocation.address, allocation)->second);
}

void TensorInference::State::release(LiveAllocations::iterator allocation, const TensorMemory& totals) {
  if (allocation == live.end()) return ledger.release(nullptr, totals, now);
  weights.freed(allocation->second);
  ledger.release(&allocation->second, totals, now);
  live.erase(allocation);
}

TensorInference::TensorInference(const KernelTable& kernels) : state_(std::make_unique<State>(kernels)) {}

TensorInference::TensorInference(const TensorInference& other)
    : state_(std::make_unique<State>(*other.state_)) {
  state_->weights.rebind(state_->live);
}

TensorInference::~TensorInference() = default;

void TensorInference::add(const Segment& segment) { state_->add(segment); }

bool TensorInference::wants_operands() const { return state_->weights.wants_operands(); }

std::vector<StepTensors> TensorInference::take_steps() { return std::exchange(state_->steps, {}); }

const StepTensors& TensorInference::latest_step() const { return state_->steps.back(); }

bool TensorInference::trains() const { return state_->trains; }

void TensorInference::visit_allocations(
    const std::function<void(const Allocation&, std::optional<MemoryCategory>)>& visit) const {
  for (const auto& [address, allocation] : state_->live) {
    const bool explained =
        state_->now.step > 0 && !(state_->in_step && state_->ledger.is_of_this_step(allocation));
    visit(allocation, explained ? std::optional(state_->ledger.category_of(allocation, true)) : std::nullopt);
  }
}

TensorResult TensorInference::result(int64_t card_bytes) const {
  const State& state = *state_;
  TensorResult result{.memory = state.ledger.result(state.live, card_bytes), .steps = state.steps};
  if (state.weights.has_model()) {
    state.weights.fill(result);
  } else {
    result.model = state.carved.model() ? *state.carved.model() : state.gradients.result();
  }
  RankMemory& memory = result.memory;
  memory.activation_bytes_per_block = state.weights.activation_bytes_per_block();
  // Without training, memory that grows is a cache of keys and values at work.
  if (state.trains && std::ssize(state.steps) == state.now.step) {
    memory.leak = find_leak(state.steps, card_bytes - memory.outside_allocator_bytes.value.value_or(0));
  }
  return result;
}

}  // namespace fastmon
