file(GLOB doctor_sources CONFIGURE_DEPENDS *.cpp)
add_library(fastmon_doctor STATIC ${doctor_sources})
target_link_libraries(fastmon_doctor PRIVATE fastmon_infer fmt::fmt nvidia_headers ${CMAKE_DL_LIBS})
