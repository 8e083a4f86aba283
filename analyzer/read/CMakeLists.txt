find_package(simdjson REQUIRED)
find_package(SQLite3 REQUIRED)
find_library(ISAL_LIBRARY isal REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)

file(GLOB_RECURSE read_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_read STATIC ${read_sources})
target_link_libraries(fastmon_read
  PUBLIC fastmon_infer fastmon_pack
  PRIVATE fastmon_summary simdjson::simdjson SQLite::SQLite3 ${ISAL_LIBRARY} ${ZSTD_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
