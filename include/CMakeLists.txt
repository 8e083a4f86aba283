# What both the shim and the analyzer build on, so it uses the standard library alone.
file(GLOB common_sources CONFIGURE_DEPENDS fastmon/*.cpp)
add_library(fastmon_common STATIC ${common_sources})
