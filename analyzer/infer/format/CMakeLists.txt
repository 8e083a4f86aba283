# The shim uses it too, and may need no shared library but libc.
find_package(nlohmann_json REQUIRED)
find_library(ZSTD_ARCHIVE libzstd.a REQUIRED)

file(GLOB format_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_format STATIC ${format_sources})
target_link_libraries(fastmon_format PUBLIC fastmon_infer PRIVATE nlohmann_json::nlohmann_json ${ZSTD_ARCHIVE})
target_compile_definitions(fastmon_format PRIVATE FASTMON_VERSION="${PROJECT_VERSION}")
