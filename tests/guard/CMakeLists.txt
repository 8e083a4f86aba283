add_executable(static_writer static_writer.c)
target_link_options(static_writer PRIVATE -static)

add_executable(in_container in_container.c)

set_target_properties(static_writer in_container PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
