find_package(nlohmann_json REQUIRED)
find_path(UTF8CPP_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)
include(html/page.cmake)

file(GLOB_RECURSE render_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_render STATIC ${render_sources} page_template.cpp)
target_include_directories(fastmon_render SYSTEM PRIVATE ${UTF8CPP_DIR})
target_link_libraries(fastmon_render PUBLIC fastmon_report PRIVATE fastmon_format nlohmann_json::nlohmann_json)
