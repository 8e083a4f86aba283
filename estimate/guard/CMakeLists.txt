file(GLOB guard_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_guard STATIC ${guard_sources})
target_link_libraries(fastmon_guard PRIVATE Threads::Threads)
