find_package(CLI11 REQUIRED)

file(GLOB cli_sources CONFIGURE_DEPENDS *.cpp)
add_executable(fastmon ${cli_sources})
target_link_libraries(fastmon PRIVATE
  fastmon_doctor fastmon_estimate fastmon_gather fastmon_read fastmon_render CLI11::CLI11)
# Parsing the command line takes no time, and optimising CLI11 takes half a minute.
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_OPTIONS -O0
  COMPILE_DEFINITIONS FASTMON_VERSION="${PROJECT_VERSION}")
