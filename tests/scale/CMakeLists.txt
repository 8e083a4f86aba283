fastmon_test(scale_test
  SOURCES history_test.cpp packing_test.cpp
  LIBRARIES fastmon_gather fastmon_merge)
