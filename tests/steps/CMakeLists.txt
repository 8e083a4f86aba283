fastmon_test(steps_test SOURCES finding_test.cpp flops_test.cpp times_test.cpp LIBRARIES fastmon_infer)
