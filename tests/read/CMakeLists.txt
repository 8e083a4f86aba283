find_package(SQLite3 REQUIRED)

fastmon_test(read_test SOURCES importers_test.cpp fuzz_readers.cpp LIBRARIES fastmon_read SQLite::SQLite3)

# Set by tests/read/fuzz, which also chooses the compiler and sanitizers.
if(FASTMON_FUZZ)
  add_executable(fuzz_readers fuzz_readers.cpp)
  target_link_libraries(fuzz_readers PRIVATE fastmon_read)
  target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)
endif()
