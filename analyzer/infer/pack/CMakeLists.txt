file(GLOB pack_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_pack STATIC ${pack_sources})
target_link_libraries(fastmon_pack PUBLIC fastmon_infer)
