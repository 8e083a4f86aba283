set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/closed_source)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_compile_options(-O0)

# nvcc lies beside the headers, in a toolkit as in NVIDIA's PyPI packages.
find_program(NVCC nvcc PATHS ${NVIDIA_cuda_h_DIR}/../bin NO_DEFAULT_PATH REQUIRED)
set(ptx ${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx)
add_custom_command(OUTPUT ${ptx} DEPENDS trainer/kernels.cu VERBATIM
  COMMAND ${NVCC} --ptx -arch=compute_75 -ccbin ${CMAKE_CXX_COMPILER} -o ${ptx}
          ${CMAKE_CURRENT_SOURCE_DIR}/trainer/kernels.cu)
set_source_files_properties(trainer/gpu.cpp PROPERTIES OBJECT_DEPENDS ${ptx} COMPILE_DEFINITIONS PTX_FILE="${ptx}")

add_library(trainer_linked OBJECT trainer/main.cpp trainer/gpu.cpp)
target_link_libraries(trainer_linked PUBLIC nvidia_headers)
add_executable(trainer_shared)
target_link_libraries(trainer_shared PRIVATE trainer_linked nullgpu_cudart nullgpu_cublasLt nullgpu_nccl)
add_executable(trainer_static)
target_link_libraries(trainer_static PRIVATE
  trainer_linked nullgpu_cudart_static nullgpu_cublasLt_static nullgpu_nccl_static)
add_executable(trainer_dlsym trainer/main.cpp trainer/gpu.cpp)
target_compile_definitions(trainer_dlsym PRIVATE THROUGH_HANDLES)
target_link_libraries(trainer_dlsym PRIVATE nvidia_headers ${CMAKE_DL_LIBS})
# Without a path of their own to the null GPU, they take NVIDIA's libraries where there is a card.
set_target_properties(trainer_shared trainer_static trainer_dlsym PROPERTIES SKIP_BUILD_RPATH ON LINK_OPTIONS -s)

add_executable(lookups programs/lookups.c)
add_library(scoped_library MODULE programs/scoped_library.c)
target_link_libraries(scoped_library PRIVATE -Wl,--no-as-needed pretend_cublas12)
add_library(other_tool MODULE programs/other_tool.c)
add_library(other_plugin MODULE programs/other_plugin.c)

fastmon_test(closed_source_test SOURCES carved_test.cpp log_line_test.cpp LIBRARIES fastmon_infer fastmon_shim_core fastmon_read)
