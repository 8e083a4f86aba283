# The shim links these two, so they use the standard library and header-only libraries alone.
find_package(nlohmann_json REQUIRED)

file(GLOB_RECURSE infer_sources CONFIGURE_DEPENDS infer/*.cpp)
add_library(fastmon_infer STATIC ${infer_sources})
target_link_libraries(fastmon_infer PUBLIC fastmon_figures PRIVATE nlohmann_json::nlohmann_json)

file(GLOB model_sources CONFIGURE_DEPENDS merge/model/*.cpp)
add_library(fastmon_model STATIC ${model_sources})
target_link_libraries(fastmon_model PUBLIC fastmon_infer PRIVATE nlohmann_json::nlohmann_json)

add_subdirectory(guard)
add_subdirectory(pack)
add_subdirectory(summary)
add_subdirectory(read)
add_subdirectory(reduce)
add_subdirectory(merge)
add_subdirectory(estimate)
add_subdirectory(render)
add_subdirectory(doctor)
add_subdirectory(cli)

# These see no events, and optimising them takes longer than all their runs save. The linker keeps the first copy
# of an inline function, so -O0 here would slow the readers.
foreach(target fastmon fastmon_doctor fastmon_estimate fastmon_guard fastmon_reduce)
  target_compile_options(${target} PRIVATE -Og)
endforeach()
foreach(target fastmon_model fastmon_render)
  target_compile_options(${target} PRIVATE -O1)
endforeach()
