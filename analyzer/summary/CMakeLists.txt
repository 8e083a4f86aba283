# Both sides use it, and each links zstd in its own way.
file(GLOB summary_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_summary STATIC ${summary_sources})
target_link_libraries(fastmon_summary PUBLIC fastmon_infer)
