// What the trainer asks of CUDA, cuBLASLt and NCCL. It keeps its own account of FLOPs and device memory.
#pragma once

#include <cublasLt.h>
#include <cuda.h>
#include <nccl.h>

#include <cstdint>
#include <vector>

#ifdef THROUGH_HANDLES
// Takes each function from its library's handle, as XLA does.
void* look_up(const char* name);
#define FUNCTION(Type, name)                                          \
  [] {                                                                \
    static const auto found = reinterpret_cast<Type>(look_up(#name)); \
    return found;                                                     \
  }()
#else
#define FUNCTION(Type, name) name
#endif

#define CALL(name, ...) check(#name, FUNCTION(decltype(&name), name)(__VA_ARGS__))

// Ends the program unless the status is 0.
void check(const char* what, int status);

// Column-major, so that each token is a column.
struct Matrix {
  float* data;
  int64_t rows, columns;
  bool transposed = false;

  Matrix t() const { return {data, rows, columns, true}; }
  int64_t size() const { return rows * columns; }
};

class Gpu {
 public:
  explicit Gpu(int device);

  float* allocate(int64_t numbers);
  void clear(float* data, int64_t numbers) const;
  void multiply(const Matrix& out, const Matrix& a, const Matrix& b, const float* bias, bool accumulate);

  // kernels.cu says what each number does.
  template <typename... Pointers>
  void launch(int kernel, int64_t count, int64_t width, Pointers... pointers) const {
    void* arguments[] = {&count, &width, static_cast<void*>(&pointers)...};
    launch_with(kernel, count, arguments);
  }

  cudaStream_t stream = nullptr;
  int64_t flops = 0, device_bytes = 0;

 private:
  void launch_with(int kernel, int64_t count, void** arguments) const;

  cublasLtHandle_t cublas_ = nullptr;
  std::vector<CUfunction> kernels_;
};
