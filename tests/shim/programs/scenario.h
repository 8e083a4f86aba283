// Small CUDA programs that the tests run with and without the shim: `scenario NAME [NUMBER]`.
#pragma once

#include <cublas_v2.h>
#include <cuda.h>

#include <cstddef>

// Any status but success ends the program with a message.
#define CHECK(call) check(static_cast<int>(call), #call)
void check(int status, const char* call);

#define SCENARIO(name)                                 \
  static void name(int number);                        \
  static const bool name##_listed = list(#name, name); \
  static void name([[maybe_unused]] int number)
bool list(const char* name, void (*run)(int)) noexcept;

// Lets the test look at the trace, or tamper with it, before the program goes on.
void wait_for_test();

// A context on one device, made current, with a kernel `touch(address, number, address)`.
class Gpu {
 public:
  explicit Gpu(int device = 0);

  void use() const;
  static CUdeviceptr allocate(size_t bytes);
  static CUstream new_stream();
  void launch(CUstream stream = nullptr, unsigned blocks = 1) const;

  // A linear layer's forward pass in fp32.
  void multiply(int m, int n, int k) const;

  CUcontext context = nullptr;
  CUfunction kernel = nullptr;
  cublasHandle_t blas = nullptr;
  CUdeviceptr first = 0, second = 0;
};

template <typename Element = float>
Element* as(CUdeviceptr address) {
  return reinterpret_cast<Element*>(address);
}
