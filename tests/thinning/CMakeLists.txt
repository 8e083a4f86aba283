add_executable(thin_trace thin_trace.cpp)
target_link_libraries(thin_trace PRIVATE fastmon_shim_core fastmon_read)
target_compile_options(thin_trace PRIVATE -O0)
set_target_properties(thin_trace PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/thinning)
