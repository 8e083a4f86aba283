# Both sides use it, and each links zstd in its own way.
file(GLOB format_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_format STATIC ${format_sources})
target_link_libraries(fastmon_format PUBLIC fastmon_infer)
