# Sanitized copies of the shim and of its unit tests, in build/sanitized/NAME/. Only scripts/sanitize builds them.
# They run against the ordinary null GPU and test programs, so that little is compiled again.

# sanitized_shim(NAME SANITIZERS [EXCEPT regex] [ALSO library...] UNIT_TESTS file...) makes the target
# sanitized_NAME. What it does not instrument comes from the ordinary build.
function(sanitized_shim name sanitizers)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "EXCEPT" "ALSO;UNIT_TESTS")
  set(folder ${PROJECT_BINARY_DIR}/sanitized/${name})
  foreach(original shim shim_core ${arg_ALSO})
    set(parts sanitized_${name}_${original})
    get_target_property(sources fastmon_${original} SOURCES)
    get_target_property(source_folder fastmon_${original} SOURCE_DIR)
    list(TRANSFORM sources PREPEND ${source_folder}/ REGEX "^[^/]")
    list(REMOVE_ITEM sources ${lookups})
    if(arg_EXCEPT)
      list(FILTER sources EXCLUDE REGEX ${arg_EXCEPT})
    endif()
    add_library(${parts} OBJECT EXCLUDE_FROM_ALL ${sources})
    target_include_directories(${parts} SYSTEM PUBLIC $<TARGET_PROPERTY:fastmon_${original},INCLUDE_DIRECTORIES>)
    target_compile_definitions(${parts} PRIVATE $<TARGET_PROPERTY:fastmon_${original},COMPILE_DEFINITIONS>)
    target_compile_options(${parts} PUBLIC -O0 -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all)
    target_compile_definitions(${parts} PUBLIC _GLIBCXX_ASSERTIONS)
    target_link_options(${parts} PUBLIC -fsanitize=${sanitizers})
  endforeach()

  list(TRANSFORM arg_ALSO PREPEND sanitized_${name}_)

  # The C++ library stays shared, so that the sanitizers see its locks.
  get_target_property(libraries fastmon_shim LINK_LIBRARIES)
  get_target_property(options fastmon_shim LINK_OPTIONS)
  list(FILTER options EXCLUDE REGEX "^-static")
  add_library(sanitized_${name} SHARED EXCLUDE_FROM_ALL)
  target_link_libraries(sanitized_${name} PRIVATE sanitized_${name}_shim sanitized_${name}_shim_core ${arg_ALSO}
    ${libraries})
  target_link_options(sanitized_${name} PRIVATE ${options})
  target_sources(sanitized_${name} PRIVATE $<TARGET_OBJECTS:unsanitized_lookups>)
  set_target_properties(sanitized_${name} PROPERTIES OUTPUT_NAME fastmon LIBRARY_OUTPUT_DIRECTORY ${folder})

  list(REMOVE_ITEM libraries fastmon_shim_loader)
  add_executable(sanitized_${name}_test EXCLUDE_FROM_ALL ${arg_UNIT_TESTS})
  target_link_libraries(sanitized_${name}_test PRIVATE sanitized_${name}_shim_core ${arg_ALSO} ${libraries}
    GTest::gtest_main)
  set_target_properties(sanitized_${name}_test PROPERTIES OUTPUT_NAME unit_tests RUNTIME_OUTPUT_DIRECTORY ${folder})
  add_dependencies(sanitized_${name} sanitized_${name}_test)
endfunction()

find_package(GTest REQUIRED)
find_package(nlohmann_json REQUIRED)
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)

# A sanitizer calls dlsym, which this file defines, before it is ready to run instrumented code.
set(lookups ${PROJECT_SOURCE_DIR}/shim/capture/handle_lookups.cpp)
add_library(unsanitized_lookups OBJECT EXCLUDE_FROM_ALL ${lookups})
target_link_libraries(unsanitized_lookups PRIVATE nvidia_headers)

sanitized_shim(address address,undefined ALSO infer common
  UNIT_TESTS tests/shim/buffers_test.cpp tests/shim/decode_test.cpp tests/steps/random_events_test.cpp)
# Those parts start no thread and take no lock.
sanitized_shim(thread thread EXCEPT "shim/(decode|thin)/|trace_encoder|timing_sampler" UNIT_TESTS tests/shim/buffers_test.cpp)
