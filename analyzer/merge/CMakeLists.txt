# The shim links this one, so it uses the standard library alone.
add_library(fastmon_figures STATIC figures/units.cpp figures/utilization.cpp)

find_package(fmt REQUIRED)
set_target_properties(fmt::fmt PROPERTIES IMPORTED_GLOBAL TRUE)
file(GLOB merge_sources CONFIGURE_DEPENDS *.cpp history/*.cpp postmortem/*.cpp)
add_library(fastmon_merge STATIC ${merge_sources})
target_link_libraries(fastmon_merge PUBLIC fastmon_figures fastmon_model fastmon_pack fmt::fmt Threads::Threads)
