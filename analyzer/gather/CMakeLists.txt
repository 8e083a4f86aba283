file(GLOB gather_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_gather STATIC ${gather_sources})
target_link_libraries(fastmon_gather PUBLIC fastmon_read PRIVATE ${ZSTD_LIBRARY})
set_source_files_properties(team.cpp PROPERTIES COMPILE_DEFINITIONS FASTMON_VERSION="${PROJECT_VERSION}")
