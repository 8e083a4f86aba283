# The shim and the analyzer both use it, and each links zstd in its own way.
find_package(nlohmann_json REQUIRED)

file(GLOB format_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_format STATIC ${format_sources})
target_link_libraries(fastmon_format PUBLIC fastmon_infer PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(fastmon_format PRIVATE FASTMON_VERSION="${PROJECT_VERSION}")
# The renderers use this object alone, and so need no zstd.
set_source_files_properties(json_writer.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
