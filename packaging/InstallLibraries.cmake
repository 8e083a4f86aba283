# Runs at install time. Copies every library that `command` needs, directly or not, into `root`, unless it matches
# `left_to_system`.
# The notices are those of the libraries' Debian packages, and of `packages`, which are compiled in.
cmake_path(ABSOLUTE_PATH root BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${command}" RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES ${left_to_system})

foreach(library ${libraries})
  # One file under the name that the loader asks for, since a wheel cannot hold links.
  cmake_path(GET library FILENAME soname)
  file(REAL_PATH "${library}" file)
  file(INSTALL "${file}" DESTINATION "${root}/lib/fastmon" TYPE PROGRAM RENAME "${soname}")

  string(REGEX REPLACE "^/usr" "" place "${file}")
  execute_process(COMMAND dpkg-query --search "${place}" "/usr${place}" OUTPUT_VARIABLE owners ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" owner "${owners}")
  list(APPEND packages ${owner})
endforeach()

foreach(package ${packages})
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  if(EXISTS "${notice}")
    file(INSTALL "${notice}" DESTINATION "${root}/share/doc/fastmon/third-party" RENAME ${package}.txt)
  else()
    message(WARNING "The notice of ${package} was not found")
  endif()
endforeach()
