file(GLOB reduce_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_reduce STATIC ${reduce_sources})
target_link_libraries(fastmon_reduce PUBLIC fastmon_read)
