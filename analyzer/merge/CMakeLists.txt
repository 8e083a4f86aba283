# The shim links this one, so it uses the standard library alone.
add_library(fastmon_figures STATIC figures/units.cpp figures/utilization.cpp)
