find_package(simdjson REQUIRED)
find_package(SQLite3 REQUIRED)
find_library(ISAL_LIBRARY isal REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)

# The shared libarchive would bring libxml2 and 30 MB of ICU, for formats that fastmon does not read. Nettle,
# which its zip reader calls, is under the LGPL and stays shared.
find_library(ARCHIVE_LIBRARY NAMES libarchive.a archive REQUIRED)
set(archive_libraries ${ARCHIVE_LIBRARY})
if(ARCHIVE_LIBRARY MATCHES "\\.a$")
  foreach(name libz.a libbz2.a liblzma.a nettle)
    find_library(${name}_path ${name} REQUIRED)
    list(APPEND archive_libraries ${${name}_path})
  endforeach()
endif()

file(GLOB_RECURSE read_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_read STATIC ${read_sources})
target_link_libraries(fastmon_read
  PUBLIC fastmon_infer fastmon_pack
  PRIVATE fastmon_format simdjson::simdjson SQLite::SQLite3 ${archive_libraries} ${ISAL_LIBRARY} ${ZSTD_LIBRARY}
          Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(reduce/message.cpp PROPERTIES
  COMPILE_DEFINITIONS FASTMON_VERSION="${PROJECT_VERSION}")
