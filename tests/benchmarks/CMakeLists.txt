set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/benchmarks)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_library(empty_subscriber MODULE cost/empty_subscriber.cpp)
target_link_libraries(empty_subscriber PRIVATE nvidia_headers ${CMAKE_DL_LIBS})

add_library(pretend_c10 SHARED cost/pretend_c10.cpp)
add_executable(calls_benchmark cost/calls_worker.cpp ../shim/programs/main.cpp)
target_link_libraries(calls_benchmark PRIVATE pretend_c10 nullgpu_cuda nullgpu_cublas nullgpu_cublasLt
  -Wl,--no-as-needed nullgpu_cupti nvidia_headers)
