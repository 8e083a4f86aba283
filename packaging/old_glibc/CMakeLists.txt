# Links everything against the glibc in FASTMON_SYSROOT. The objects are compiled as ever, so a function that
# this glibc lacks fails the link.
set(ZSTD_LIBRARY -l:libzstd.a CACHE STRING "")
find_library(SQLite3_LIBRARY libsqlite3.a REQUIRED)

add_library(fmt_objects OBJECT fmt.cpp)
add_library(newer_functions OBJECT newer_functions.cpp)

add_library(old_glibc INTERFACE)
add_dependencies(old_glibc newer_functions)
target_link_libraries(old_glibc INTERFACE $<TARGET_OBJECTS:newer_functions> -lpthread -ldl -lrt)
target_link_options(old_glibc INTERFACE
  --sysroot=${FASTMON_SYSROOT} -B${FASTMON_SYSROOT}/usr/lib64 -L${FASTMON_SYSROOT}/usr/lib64
  -static-libstdc++ -static-libgcc LINKER:--as-needed,--allow-shlib-undefined,--gc-sections)
