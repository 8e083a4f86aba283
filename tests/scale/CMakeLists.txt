fastmon_test(scale_test
  SOURCES history_test.cpp packing_test.cpp reduce_test.cpp
  LIBRARIES fastmon_read fastmon_report)
