// What inference costs on the shim's writer thread: CPU time per event, and memory.
// Usage: inference_benchmark [BLOCKS [STEPS]]. Each block has two weights, each with a gradient and two
// moments.
#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "tests/steps/recorder.h"

namespace fastmon::test {
namespace {

constexpr int64_t kWidth = 64, kBytes = kWidth * kWidth * 4;
enum Kind : uint8_t { kWeight, kGradient, kMean, kVariance, kActivation, kKinds };

double peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

class Job : Recorder {
 public:
  explicit Job(int weights) : weights_(weights) {
    inference_.begin({});
    each_weight([&](int weight) { allocate(weight, kWeight, kBytes); });
  }

  void step(bool first) {
    copy(CopyDirection::kHostToDevice, kBytes);
    each_weight([&](int weight) {
      allocate(weight, kActivation, kBytes);
      multiply(true, false, address(weight, kWeight), address(weight, kActivation));
    });
    phase = Phase::kBackward;
    each_weight([&](int weight) {
      allocate(weight, kGradient, kBytes);
      multiply(false, true, address(weight, kActivation), address(weight, kGradient));
      allocate(weight, kActivation, -kBytes);
    });
    phase = Phase::kUnknown;
    each_weight([&](int weight) {
      if (first) allocate(weight, kMean, kBytes), allocate(weight, kVariance, kBytes);
      kernel(kAdamKernel);
      Operands operands{OperandLayout::kForeach, 4};
      for (const Kind kind : {kWeight, kGradient, kMean, kVariance})
        operands.tensors.push_back({address(weight, kind), kWidth * kWidth, DataType::kF32});
      if (inference_.wants_operands()) add(std::move(operands));
    });
    each_weight([&](int weight) { allocate(weight, kGradient, -kBytes); });
  }

  void report() {
    drain();
    inference_.flush();
    std::printf("%ld steps, %d live tensors, %.0f ns per event\n", inference_.poll().at(0).steps_finished,
                4 * weights_,
                1e9 * static_cast<double>(clocks_) / CLOCKS_PER_SEC / static_cast<double>(fed_));
  }

 private:
  static Address address(int weight, Kind kind) {
    return (Address{1} << 32) + static_cast<Address>(weight * kKinds + kind) * kBytes;
  }

  template <typename Action>
  void each_weight(Action action) {
    for (int weight = 0; weight < weights_; ++weight) {
      action(weight);
      if (events.size() >= 4096) drain();
    }
  }

  void allocate(int weight, Kind kind, int64_t bytes) {
    allocated_ += bytes;
    add(TensorMemory{address(weight, kind), bytes, allocated_, allocated_});
  }

  void multiply(bool transpose_a, bool transpose_b, Address input, Address output) {
    Gemm matmul = gemm(kWidth, kWidth, kWidth, transpose_a, transpose_b);
    matmul.a = input;
    matmul.d = output;
    call(matmul);
  }

  void drain() {
    fed_ += events.size();
    const std::clock_t start = std::clock();
    feed(inference_);
    inference_.poll();
    clocks_ += std::clock() - start;
  }

  Inference inference_{Inference::Mode::kLive};
  const int weights_;
  int64_t allocated_ = 0;
  size_t fed_ = 0;
  std::clock_t clocks_ = 0;
};

}  // namespace
}  // namespace fastmon::test

int main(int count, char** arguments) {
  const int blocks = count > 1 ? std::atoi(arguments[1]) : 100,
            steps = count > 2 ? std::atoi(arguments[2]) : 1000;
  const double before_mib = fastmon::test::peak_mib();
  fastmon::test::Job job(2 * blocks);
  for (int step = 0; step < steps; ++step) job.step(step == 0);
  job.report();
  std::printf("%.1f MiB of peak resident memory\n", fastmon::test::peak_mib() - before_mib);
}
