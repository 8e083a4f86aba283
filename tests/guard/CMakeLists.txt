add_executable(guarded guarded.cpp)
target_link_libraries(guarded PRIVATE fastmon_guard)
target_compile_options(guarded PRIVATE -O0)

add_executable(static_writer static_writer.c)
target_link_options(static_writer PRIVATE -static)

set_target_properties(guarded static_writer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
