# Puts the command's libraries into a release. Debian's shared simdjson and ISA-L need nothing newer than
# glibc 2.28, so they travel as they are; old_glibc/ has the others linked in.
set_target_properties(fastmon PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/fastmon" BUILD_WITH_INSTALL_RPATH ON)
target_sources(fastmon PRIVATE $<TARGET_OBJECTS:fmt_objects>)

foreach(name simdjson isal)
  find_library(${name}_link ${name} REQUIRED)
  file(REAL_PATH ${${name}_link} library)
  string(REGEX MATCH "lib${name}\\.so\\.[0-9]+" soname ${library})
  install(PROGRAMS ${library} DESTINATION ${root}/lib/fastmon RENAME ${soname})
endforeach()

list(FILTER system_packages INCLUDE REGEX "^(lib|nlohmann)")
foreach(package ${system_packages})
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  install(FILES ${notice} DESTINATION ${root}/share/doc/fastmon/third-party RENAME ${package}.txt)
endforeach()
