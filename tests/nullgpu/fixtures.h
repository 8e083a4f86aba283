// What the null GPU's tests share.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cupti.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>
#include <thread>
#include <utility>
#include <vector>

// Success is zero in all of NVIDIA's libraries.
#define ASSERT_OK(call) ASSERT_EQ(static_cast<int>(call), 0)

namespace nullgpu_test {

using Environment = std::vector<std::pair<const char*, const char*>>;

// The null GPU reads its variables once, so a test that sets them needs a process of its own.
template <class Body>
void in_new_process(const Environment& environment, const Body& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    for (const auto& [name, value] : environment) setenv(name, value, 1);
    body();
    // Only the child's stderr is shown.
    const testing::TestResult& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int part = 0; part < result.total_part_count(); ++part) std::cerr << result.GetTestPartResult(part);
    std::_Exit(result.Failed() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

inline CUfunction load_kernel(const std::string& name, const std::string& parameters = "") {
  cudaFree(nullptr);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  cuModuleLoadData(&module,
                   (".version 8.0\n.visible .entry " + name + "(" + parameters + ") { ret; }").c_str());
  cuModuleGetFunction(&function, module, name.c_str());
  return function;
}

inline CUresult launch(CUfunction function, CUstream stream = nullptr) {
  return cuLaunchKernel(function, 2, 3, 4, 32, 1, 1, 0, stream, nullptr, nullptr);
}

inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

template <class Element>
Element* upload(const std::vector<Element>& values) {
  void* memory = nullptr;
  cudaMalloc(&memory, values.size() * sizeof(Element));
  cudaMemcpy(memory, values.data(), values.size() * sizeof(Element), cudaMemcpyHostToDevice);
  return static_cast<Element*>(memory);
}

template <class Element>
std::vector<Element> download(const Element* memory, size_t count) {
  std::vector<Element> values(count, 99);
  cudaMemcpy(values.data(), memory, count * sizeof(Element), cudaMemcpyDeviceToHost);
  return values;
}

// Stalls a stream until it is opened, so that no test depends on how fast it runs.
class Gate {
 public:
  explicit Gate(cudaStream_t stream) : stream_(stream) {
    cudaLaunchHostFunc(
        stream, [](void* gate) { static_cast<Gate*>(gate)->open_.wait(false); }, this);
  }
  Gate(const Gate&) = delete;
  ~Gate() { open(); }

  void open() {
    open_ = true;
    open_.notify_all();
    cudaStreamSynchronize(stream_);
  }

 private:
  cudaStream_t stream_;
  std::atomic<bool> open_ = false;
};

// Collects CUPTI's kernel records while it lives.
class KernelRecords {
 public:
  KernelRecords() {
    cuptiActivityRegisterCallbacks(
        [](uint8_t** buffer, size_t* size, size_t* max_records) {
          *buffer = static_cast<uint8_t*>(std::malloc(*size = 1 << 20));
          *max_records = 0;
        },
        [](CUcontext, uint32_t, uint8_t* buffer, size_t, size_t valid) {
          for (CUpti_Activity* record = nullptr;
               cuptiActivityGetNextRecord(buffer, valid, &record) == CUPTI_SUCCESS;) {
            if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
              ++others;
            } else {
              delivered.push_back(*reinterpret_cast<CUpti_ActivityKernel10*>(record));
            }
          }
          std::free(buffer);
        });
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  }
  KernelRecords(const KernelRecords&) = delete;

  ~KernelRecords() {
    cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  }

  std::vector<CUpti_ActivityKernel10> flush(uint32_t flags = 0) {
    cuptiActivityFlushAll(flags);
    return std::exchange(delivered, {});
  }

  // Waits for the device, and returns the records in the order of their launches.
  std::vector<CUpti_ActivityKernel10> finished() {
    cudaDeviceSynchronize();
    auto records = flush();
    std::ranges::sort(records, {}, [](const auto& record) { return record.gridId; });
    return records;
  }

  static inline int others = 0;

 private:
  static inline std::vector<CUpti_ActivityKernel10> delivered;
};

inline double seconds_of(const CUpti_ActivityKernel10& record) {
  return static_cast<double>(record.end - record.start) / 1e9;
}

}  // namespace nullgpu_test
