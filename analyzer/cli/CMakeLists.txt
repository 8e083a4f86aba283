find_package(CLI11 REQUIRED)

file(GLOB cli_sources CONFIGURE_DEPENDS *.cpp)
add_executable(fastmon ${cli_sources})
target_link_libraries(fastmon PRIVATE
  fastmon_estimate fastmon_reduce fastmon_read fastmon_render fastmon_merge fastmon_pack fastmon_infer
  fastmon_doctor CLI11::CLI11)
# Parsing the command line takes no time, and optimising CLI11 takes half a minute.
# The linker keeps the first copy of an inline function, so -O0 here would slow the readers.
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_OPTIONS -Og
  COMPILE_DEFINITIONS FASTMON_VERSION="${PROJECT_VERSION}")
