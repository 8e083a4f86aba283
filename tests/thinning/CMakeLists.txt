fastmon_test(thinning_test SOURCES format_test.cpp thinning_test.cpp LIBRARIES fastmon_shim_core fastmon_read)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/thinning)
add_compile_options(-O0)

add_executable(thin_trace thin_trace.cpp)
target_link_libraries(thin_trace PRIVATE fastmon_shim_core fastmon_read)

add_executable(steady_job steady_job.cpp ../shim/programs/main.cpp)
target_link_libraries(steady_job PRIVATE pretend_c10 nullgpu_cuda nullgpu_cublas Threads::Threads
  -Wl,--no-as-needed nullgpu_cupti nvidia_headers)
